"""--verify: compares the first steps on the ranks with those of one plain process.

The kernel makes two ordinary runs of the cell (`launching`). In the first, each rank keeps a
*record* of its batches and its optimizer steps (`recording`, `operations`, `steps`).
The second is the *plain process*: a world of one on the CPU (`plain_process`), which is given the
ranks' batches joined, and compares each of its steps with the records (`comparison`).
"""
