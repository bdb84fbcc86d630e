"""The tables of the manual, as the rows that drive tests."""

from tests.paths import ROOT


def table_rows(page, first_heading):
    """(section, cells) for each row of each table on `page` whose first column is `first_heading`."""
    section, inside = "", False
    for line in (ROOT / "docs" / page).read_text(encoding="utf-8").splitlines():
        if line.startswith("#"):
            section = line.lstrip("# ")
        cells = [cell.strip() for cell in line.strip("|").split(" | ")]
        if not line.startswith("|"):
            inside = False
        elif cells[0] == first_heading:
            inside = True
        elif inside and cells[0] != "---":
            yield section, cells
