"""Expressions that give the same as a value of the graph, and that a rule may match in its place.

Each kind is a `Provider` in a module of its own here. The index asks the providers which patterns
a value may match through them, and the matcher asks for the expressions. The graph never changes
for one: its calls are *virtual*.
"""

from rewrite._startup import import_modules_of

import_modules_of(__name__)
