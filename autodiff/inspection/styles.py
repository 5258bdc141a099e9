"""The look of a picture, as Graphviz attributes."""

from typing import TypeAlias

Style: TypeAlias = dict[str, str]

_FONT, _GREY, _ORANGE, _BLUE = "Helvetica", "#5f6368", "#e07b00", "#4a74c4"

PAGE = {
    "fontname": _FONT,
    "fontsize": "11",
    "ranksep": "0.25",
    "nodesep": "0.2",
    "newrank": "true",  # The old ranking fails on nested clusters.
}
HURRIED_PAGE = {"splines": "line", "nslimit": "2", "mclimit": "0.3"}
BOX = {
    "fontname": _FONT,
    "fontsize": "11",
    "shape": "box",
    "style": "filled,rounded",
    "fillcolor": "white",
    "height": "0.26",
    "width": "0.4",
    "margin": "0.08,0.03",
}
EDGE = {"fontname": _FONT, "fontsize": "9", "arrowsize": "0.6", "color": _GREY, "fontcolor": _GREY}
CLUSTER = {"labeljust": "l", "style": "filled,rounded"}

# Boxes.
PORT = {"shape": "ellipse", "fillcolor": "#e8eaed", "margin": "0.03,0.02"}
SAVED = {"shape": "cylinder", "style": "filled", "fillcolor": "#ffe0b2", "color": _ORANGE}
PRODUCT = {"fillcolor": "#cfe0fc"}
VIEW = {"color": "#b5b9be", "fontcolor": _GREY}
FOREIGN = {"fillcolor": "#fbd9d5"}
CHOICE = {"shape": "diamond", "style": "filled"}
REFERENCE = {"shape": "plaintext", "style": "", "fontcolor": _GREY}

# Clusters, and the boxes that stand for them in an overview.
KERNEL = {"fillcolor": "#e3f2e1", "color": "#4c9a47"}
LOOP = {"fillcolor": "#e6eefb", "color": _BLUE}
BRANCH = {"fillcolor": "#fdf7df", "color": "#c2a629"}
GRAD_OF = {"fillcolor": "#f5e9f7", "color": "#a061ad"}
PLAIN = {"fillcolor": "#fafafa", "color": "#9aa0a6"}

# Edges.
CONTROL = {"style": "dotted"}
CARRY = {"style": "dashed", "color": _BLUE}
SAVING = {"style": "dashed", "color": _ORANGE, "minlen": "0"}
