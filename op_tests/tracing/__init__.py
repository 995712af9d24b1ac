"""torch.compile, torch.export, the other tracers and autograd."""
