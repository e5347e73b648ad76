"""What needs real ranks: the folders of --each, a bucket, and SIGTERM."""

import os

import psutil

from tests.cells import IMPORTS
from tests.kernel import ROOT, eventually


def test_items_whose_labels_differ_in_signs_only_have_a_folder_each(kernel):
    cell = """%%xla_spawn -n 1 --backend torch --each op=['*','/'] --out seen
seen = []
for _ in xla_magic.Checkpoint(folder, seen=seen).loop(range(length)):
    seen.append(op)"""
    kernel.run("folder, length = 'saves', 1")
    kernel.run(cell)
    assert kernel.value("seen") == [["*"], ["/"]]
    first = min(kernel.folder.glob("saves/*"), key=os.path.getmtime)
    first.rename(first.with_name("op=_"))  # Earlier releases named it so.
    kernel.run("length = 2")
    assert "Resuming from saves/op=_/" in kernel.run(cell).text
    assert kernel.value("seen") == [["*", "*"], ["/", "/"]]


BUCKET = f"""
import runpy
bucket = runpy.run_path('{ROOT}/tests/checkpoint/bucket.py')['Bucket']()
env = dict(STORAGE_EMULATOR_HOST=bucket.url, GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT='false')
"""
IN_THE_BUCKET = """%%xla_spawn -n 2 --device cpu --backend torch --out total
os.environ.update(env)
import fsspec
fsspec.config.conf['gs'] = fsspec.config.conf['gcs'] = dict(token='anon', project='test')
total = torch.zeros(1)
for item in xla_magic.Checkpoint('gs://bucket/run', every=1, keep=1, total=total).loop(range(length)):
    total += 1
"""


def test_gcsfs_errors_lose_no_save(kaggle):
    """The virtual TPU's kernel is in a network namespace with no route out."""
    kaggle.run(f"{IMPORTS}{BUCKET}length = 3\nbucket.faults = [['save-00000[23]/__1', 401, 99]]")
    try:
        text = kaggle.run(IN_THE_BUCKET).text
        assert "could not be written to gs://bucket/run" in text, text
        assert "The last good one is gs://bucket/run/save-000001" in text
        kaggle.run("length, bucket.faults = 5, [['GET .*distcp', 503, 1]]")
        text = kaggle.run(IN_THE_BUCKET).text
        assert "Resuming from gs://bucket/run/save-" in text and "Warning" not in text, text
        assert kaggle.value("total.item(), bucket.faults[0][2]") == (5, 0)
        assert len(kaggle.value("{name.split('/')[1] for name in bucket.objects}")) == 1
    finally:
        kaggle.run("bucket.shutdown()")


def test_sigterm_to_ranks_and_then_their_workers_saves(kernel):
    kernel.run(IMPORTS)
    running = kernel.start("""%%xla_spawn -n 2 --backend torch --no-monitor
for item in xla_magic.Checkpoint('saves').loop(DataLoader(range(99), num_workers=1)):
    pathlib.Path(f'at-{rank}').write_text(str(os.getpid()))
    time.sleep(1)""")
    kernel.wait_for("at-0", "at-1")
    pids = [int(eventually((kernel.folder / f"at-{rank}").read_text)) for rank in range(2)]
    ranks = list(map(psutil.Process, pids))
    for process in [*ranks, *(child for rank in ranks for child in rank.children())]:
        process.terminate()
    assert "it resumes from saves/save-000001" in kernel.finish(running).error
