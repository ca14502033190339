"""What the pages have in common."""

from typing import ClassVar, Generic, TypeVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.widgets import Input, Static

from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.session import Session
from holdlight_sidecar.tui.table import Table

Row = TypeVar("Row")


class Label(Static):
    """Lays itself out again only when its text has changed."""

    def __init__(self, id: str | None = None, classes: str | None = None) -> None:
        super().__init__(markup=False, id=id, classes=classes)
        self._shown: tuple[object, ...] = ()

    def say(self, text: Text) -> bool:
        shown = (text.plain, text.style, text.spans)
        if changed := shown != self._shown:
            self._shown = shown
            self.update(text, layout=not self.has_class("line"))
        return changed


class Pane(VerticalScroll, inherit_bindings=False):
    """Text to scroll through, under a title."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "scroll_up", show=False),
        Binding("down,j", "scroll_down", show=False),
        Binding("pageup", "page_up", show=False),
        Binding("pagedown", "page_down", show=False),
        Binding("g", "scroll_home", show=False),
        Binding("G", "scroll_end", show=False),
    ]

    def __init__(self, id: str) -> None:
        self._label = Label()
        super().__init__(self._label, id=id)

    def say(self, title: Text | str, text: Text) -> None:
        self.border_title = look.heading(look.line(title) if isinstance(title, str) else title)
        if self._label.say(text):
            self.scroll_home(animate=False)


class Page(Vertical):
    """One tab of the TUI. It draws what the session has, whenever it is told to."""

    NAME: ClassVar[str]
    OF_ONE_RUN: ClassVar[bool] = True

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def redraw(self) -> None:
        raise NotImplementedError

    def take_focus(self) -> None:
        self.focus()

    def back(self) -> bool:
        """Undo something of the page's own, if there is anything."""
        return False


class ListPage(Page, Generic[Row]):
    """A table with a search."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("slash", "search", "search", key_display="/")]
    table: Table[Row]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.search_box = Input(placeholder="search", compact=True, select_on_focus=False, disabled=True)
        self.search_box.cursor_blink = False

    @property
    def search(self) -> str:
        return self.search_box.value.strip()

    def take_focus(self) -> None:
        self.table.focus()

    def back(self) -> bool:
        if not self.table.has_focus and not self.search_box.has_focus:
            self.take_focus()
        elif self.search_box.disabled:
            return False
        else:
            self.search_box.clear()
            self.on_input_submitted()
        return True

    def action_search(self) -> None:
        self.search_box.disabled = False
        self.screen.set_focus(self.search_box)

    def on_input_changed(self) -> None:
        self.session.changed()

    def on_input_submitted(self) -> None:
        self.screen.set_focus(self.table)
        self.search_box.disabled = not self.search
