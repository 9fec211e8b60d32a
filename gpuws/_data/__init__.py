"""Moving data: copies between host and device, and .npy, .npz and .safetensors files."""
