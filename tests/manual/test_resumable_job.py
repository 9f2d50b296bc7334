from tests.support import python


def test_a_job_that_is_killed_at_random_delivers_its_result_and_does_each_step_once(seed):
    result = python("docs/examples/resumable_job.py", seed)
    assert result.returncode == 0, result.stderr
    counts = dict(line.split(": ") for line in result.stdout.splitlines())
    assert int(counts.pop("kills")) > 0
    assert counts == {"result": str(sum(range(17))), "steps": "15", "bills": "15"}
