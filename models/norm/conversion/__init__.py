"""`cmbn.convert`: the norm methods in any PyTorch network, inside its own training loop."""
