"""Built-in models. A model knows nothing of devices, restarts or stopping."""
