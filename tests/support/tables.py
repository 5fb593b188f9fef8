"""One table, saved in the ways that people save them."""

import csv
import io

DEFAULT = {"delimiter": ",", "encoding": "utf-8", "lineterminator": "\n", "header": True}
FORMS = {
    "clean": {},
    "no header": {"header": False},
    "semicolons": {"delimiter": ";"},
    "tabs": {"delimiter": "\t", "header": False},
    "spaces only": {"delimiter": " ", "header": False},
    "decimal commas": {"delimiter": ";", "mark": ","},
    "quoted decimal commas": {"mark": ","},
    "all quoted": {"quoting": csv.QUOTE_ALL},
    "BOM": {"encoding": "utf-8-sig", "header": False},
    "UTF-16": {"encoding": "utf-16", "delimiter": "\t", "lineterminator": "\r\n"},
    "UTF-16 without a BOM": {"encoding": "utf-16-be"},
    "Windows": {"encoding": "cp1252", "title": "Größe à 25 °C\r\n", "lineterminator": "\r\n"},
    "title": {"title": "Recordings, second try\nRate,100\n\n"},
    "title without a header": {"title": "Recordings\n", "header": False},
    "separator line": {"title": "sep=;\n", "delimiter": ";", "mark": ","},
    "index": {"index": ""},
    "index read back": {"index": "Unnamed: 0"},
    "index without a header": {"index": "", "header": False},
    "numbered columns": {"index": "", "stem": ""},
    "empty rows": {"lineterminator": "\n,,\n\n"},
    "trailing delimiter": {"lineterminator": ",\n"},
    "padded": {"pad": True},
    "label first": {"place": 0},
    "label first without a header": {"place": 0, "header": False},
    "label inside": {"place": 2},
    "text labels": {"text": True},
    "text labels first, in any case": {"text": True, "place": 0, "header": False, "pad": True},
}


def write_table(path, x, y, form, names=None):
    form = DEFAULT | FORMS[form]
    mark, place = form.get("mark", "."), form.get("place", x.shape[1])
    rows = [[repr(float(value)).replace(".", mark) for value in row] for row in x]
    labels = [names[label] if form.get("text") else str(label) for label in y]
    numbers = list(map(str, range(len(x))))
    if form["header"]:
        rows.insert(0, [f"{form.get('stem', 'f')}{index}" for index in range(x.shape[1])])
        labels, numbers = ["label", *labels], [form.get("index"), *numbers]
    text = io.StringIO()
    options = {key: form[key] for key in ("delimiter", "lineterminator", "quoting") if key in form}
    for at, (row, label, number) in enumerate(zip(rows, labels, numbers, strict=True)):
        cells = [*[number] * ("index" in form), *row[:place], label, *row[place:]]
        if form.get("pad"):
            cells = [f" {cell if at % 2 else cell.upper()}  " for cell in cells]
        csv.writer(text, **options).writerow(cells)
    path.write_bytes((form.get("title", "") + text.getvalue()).encode(form["encoding"]))
    return path
