"""The errors of checkpoints, on the disk and in a mirror."""


class CheckpointError(OSError):
    """A checkpoint could not be written, or none of a run's checkpoints can be read."""


class MirrorError(CheckpointError):
    """A mirror cannot be used. The message holds no credential."""
