"""The EM loop, for any model. Nothing here knows about Gaussians."""
