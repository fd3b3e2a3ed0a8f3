"""How each type of term is matched. Every module here adds its steps to the matcher's table."""

from rewrite._startup import import_modules_of

import_modules_of(__name__)
