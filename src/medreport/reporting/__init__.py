"""Tables, figures and pages, made from `results.csv`.

A table (`table.py`) is made in three steps, which `write.py` runs for a whole data set:

1. Specify. A `TableSpec` (`spec.py`) names a table's experiments and columns. `paper_tables.py` lists the
   specs of the score tables, from `columns.py` and `parts.py`. `selection_tables.py` has the claims, the
   grids and cross-validation, and `board.py` the ReXrank board.
2. Fill. `fill.py` turns a spec into a `Table`, with our scores (`scores.py`), the papers' figures
   (`published.py`) and the notes that explain them (`notes.py`).
3. Render. `panels.py` turns a `Table` into grids of text. `render.py` sets those as Markdown and CSV,
   `latex.py` as LaTeX, and `terminal.py` as plain text.

To add a table, add a `TableSpec` to the list in `paper_tables.dataset_specs`. It is then written in every
format and shown on the report page. A table of the usual scores needs no code: give some experiments a word
of your own in their `tables` setting.

`custom_table.py` and `custom_figures.py` make what `medreport table` and `medreport figure` are asked for.
`figures.py` draws the PNG figures of the tables' folder, `page/` is the report page,
and `review/` is the blinded review.
"""
