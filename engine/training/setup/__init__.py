"""From the arguments of a run to its cfg, device and output directory."""
