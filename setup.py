"""For tools that predate pyproject.toml, which holds all the metadata."""

from setuptools import setup

setup()
