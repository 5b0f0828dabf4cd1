"""A report, read back."""

from base64 import b64decode
from html.parser import HTMLParser

RETURN_FIGURES = {"returns", "behaviour"}
MODEL_FIGURES = {"rollouts", "context", "multi_step", "warning", "task_space"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.figures = [], "", {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "img":
            self.figures[self.tags[-1][1]["id"]] = b64decode(attributes["src"].partition("base64,")[2]).decode()
        self.tags.append((tag, attributes))

    def handle_data(self, text):
        self.text += text + " "
