"""The instruction of a LIBERO task, which is the same in its demonstrations and in its evaluation."""

from vla_rl.platforms import libero_instruction

# Published policies were trained on the names of the task files. For these benchmark tasks, the file's text differs.
_BOWLS = (
    "between the plate and the ramekin",
    "from table center",
    "in the top drawer of the wooden cabinet",
    *(f"next to the {thing}" for thing in ("ramekin", "cookie box", "plate")),
    *(f"on the {thing}" for thing in ("ramekin", "cookie box", "stove", "wooden cabinet")),
)
_GROCERIES = (
    *("alphabet soup", "bbq sauce", "butter", "chocolate pudding", "cream cheese"),
    *("ketchup", "milk", "orange juice", "salad dressing", "tomato sauce"),
)
_TEXT_IN_FILE = {
    **{
        f"pick up the black bowl {place} and place it on the plate": (
            f"pick the akita black bowl {place} and place it on the plate"
        )
        .replace("cookie", "cookies")
        .replace("drawer", "layer")
        for place in _BOWLS
    },
    **{
        f"pick up the {item} and place it in the basket": f"pick the {item} and place it in the basket"
        for item in _GROCERIES
    },
    **{
        f"pick up the {color} mug and place it to the right of the caddy": (
            f"pick up the {color} mug and place it to the right compartment of the caddy"
        )
        for color in ("red", "white")
    },
    "open the middle drawer of the cabinet": "open the middle layer of the drawer",
    "open the top drawer and put the bowl inside": "open the top layer of the drawer and put the bowl inside",
    "put the wine bottle on top of the cabinet": "put the wine bottle on the top of the drawer",
    "put the bowl on top of the cabinet": "put the bowl on the top of the drawer",
    "put the cream cheese in the bowl": "put the cream cheese on the bowl",
    "put the middle black bowl on the plate": "put the black bowl in the middle on the plate",
    "stack the middle black bowl on the back black bowl": (
        "stack the black bowl in the middle on the black bowl at the front"
    ),
}


def libero_prompt(task_name: str, language: str) -> str:
    """`language` is the text in the task's file. A benchmark task uses its file name, and any other that text."""
    named, written = libero_instruction(task_name), " ".join(language.split())
    return named if written.lower() in (named, _TEXT_IN_FILE.get(named)) else written
