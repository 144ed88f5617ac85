"""What every layer above needs from PyTorch and the native module: views, streams, allocation and dispatch."""
