"""What the contract tests run on, besides this machine's own devices."""

from platforms import cpus, emulated, older_gpus, other_device

ALL = {each.name: each for kind in (cpus, emulated, older_gpus, other_device) for each in kind.PLATFORMS}
