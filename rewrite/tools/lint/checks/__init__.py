"""The checks of `lint`. Each is defined with `codes.check`, in any module of this package."""

from rewrite._startup import import_modules_of

import_modules_of(__name__)
