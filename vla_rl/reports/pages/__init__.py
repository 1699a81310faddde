"""The HTML pages of `report` and `replay`, with their templates."""
