import pytest

pytest.register_assert_rewrite("tests.tools.lsp.scenes")
