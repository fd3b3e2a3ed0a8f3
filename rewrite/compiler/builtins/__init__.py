"""The names that the rule language defines: its functions, operators, constants and types.

A function is defined once, with `record.define`, in any module of this package.
"""

from rewrite._startup import import_modules_of

import_modules_of(__name__)
