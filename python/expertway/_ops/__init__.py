"""The operations behind `functional`: their schemas, fakes and gradients."""

from functools import partial

from .. import _pickles

# Stored pickles name the public operations here.
__getattr__ = partial(_pickles.find, __name__)
