"""The network that a cfg describes, its norm layer and its `.weights` file."""
