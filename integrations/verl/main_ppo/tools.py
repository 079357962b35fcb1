"""A tool, as `multi_turn.function_tool_path` takes it."""

from verl.tools.function_tool import function_tool


@function_tool
def gauge(city: str) -> str:
    """Measure the wind.

    Args:
        city: Where.
    """
    return "north, at twelve knots"
