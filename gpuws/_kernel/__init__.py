"""The kernel "Python (gpuws)": ipykernel with a spare, a second process that has done the notebook's imports already.

It is imported as `gpuws_kernel`, and imports nothing else of gpuws.
"""
