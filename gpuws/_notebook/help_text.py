"""What `%gpu help` prints."""

HELP = """\
Declare arrays, models and tables that survive re-runs, reloads and crashes. `xp` is CuPy, or NumPy without a GPU.

  %gpu x = EXPR             evaluate once; running it again reuses x unless what it reads has changed
  %gpu q, r = EXPR          unpack several values; a dict of arrays takes one name
  %%gpu build a b           declare by a cell that assigns a and b; its other variables are dropped
  %gpu load x PATH          declare from a .npy, .npz or .safetensors file; --key K picks one member
      --keep                outlive the variable, and a restart
      --fresh               evaluate again in any case
      --object              hold it as what it is, even if it would convert to arrays; for load: --torch
      --cluster             EXPR gives a Dask array; hold its chunks in the workers' workspaces
      --device N            on that device
      --watch PATH          evaluate again when this file, or anything in this directory, changes

  %gpu, %gpu ls             list what the workspace holds
  %gpu panel [--dock]       a live view; docked, it stays in sight
  %gpu save x PATH          write to a .npy, .npz or .safetensors file
  %gpu why [--deep] [x]     what holds x, and the line that lets it go; or what fills the device
  %gpu free x ... | --all   take out of the workspace, and delete the variable
  %gpu keep x ... | --all   keep as --keep does, also an ordinary variable; --object keeps it unconverted
  %gpu unkeep x ...         let it go with its variable again
  %gpu restore [x ...]      bind what is waiting from before a restart
  %gpu refresh [x ...]      rebuild what is out of date; with --fresh, also if it is kept and modified
  %gpu park x ... | --all   move to host RAM to make room; views and tensors stay valid
  %gpu unpark x ... | --all move back
  %gpu checkpoint [x ...]   copy the kept entries and the random state; --label L names the copy
  %gpu rollback [x ...]     put them back; --label L picks a copy, and %gpu free --checkpoint L drops one
  %gpu dump [x ...] --to D  write entries to a folder; %gpu restore --from D brings them back
  %gpu attach x --from W    map x of workspace W read-only; --as y, --checkpoint L; %gpu ls --workspaces lists them
  %gpu trim                 give back every cache
  %%gpu kernel [OPTIONS]    compile CUDA C++, and bind each __global__ function by name
  %gpu doctor               check the set-up
  %gpu help                 this text

%config GPUWorkspace lists the settings."""
