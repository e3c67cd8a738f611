"""What the oldest supported frameworks lack."""

from importlib import metadata

from packaging.version import Version


def is_older(distribution, version):
    return Version(metadata.version(distribution)) < Version(version)
