"""The MoE module, the modules that hold quantised weights, and their loaders."""
