"""Which precision a job gets, and the reason that its quote gives."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import trio
from safetensors.numpy import load_file, save_file

from node.jobs.folder import JobFolder
from node.jobs.request import JobRequest, PrecisionChoice, with_new_defaults
from node.models.resolve import resolve_model
from node.net.interface import RefusedError, UnreachableError
from node.roles.requester import precision
from node.worker.compute.exact.selection import BACKEND_VARIABLE
from protocol.codec import decode, encode
from protocol.errors import UserError
from protocol.jsonform import from_json
from protocol.messages import ExactReply, Willingness
from protocol.rules import DEVNET_RULES, TRAINERS
from tests.node.results.samples import Requesting

WILLING, NOT_IN_EXACT, UNWILLING = Willingness
AUTO, EXACT = PrecisionChoice.AUTO, PrecisionChoice.EXACT


def seats(count, first=0):
    return {f"verifier {number}" for number in range(first, first + count)}


def messenger_of(answers):
    """Trainer `n` gives `answers[n]`: a willingness, an error, or a list of them in turn."""

    async def ask(trainer, _inquiry, _kind):
        answer = answers[int(trainer)]
        answer = answer.pop(0) if isinstance(answer, list) else answer
        if answer is None:
            await trio.sleep_forever()
        if isinstance(answer, Exception):
            raise answer
        return ExactReply(answer)

    async def publish(_message):
        await trio.lowlevel.checkpoint()  # Where a wait of no time ends.

    return SimpleNamespace(ask=ask, publish=publish)


@pytest.fixture
def requester(tmp_path, llama):
    def make(model=llama, ordinary=3, exact=3, trainers=(WILLING,)):
        node = Requesting(tmp_path / "home", model)
        pools = {TRAINERS: set(map(str, range(len(trainers))))}
        pools[resolve_model(str(model)).pin.id] = seats(ordinary)
        node.chain.state.pool = lambda pool: pools.get(pool, seats(exact))
        node.role._quoter._messenger = messenger_of(trainers)
        return node

    return make


def falls_back(node, examples, why, **settings):
    job = node.quote(examples, precision=AUTO, **settings)
    assert (job.spec.recipe.precision, job.spec.pool) == ("float32", job.spec.model.id)
    assert why in job.quote.why_precision
    with pytest.raises(UserError, match=f"cannot have --precision exact, because .*{why}"):
        node.quote(examples, precision=EXACT, **settings)
    assert node.role.jobs.all() == [job]
    return job


@pytest.mark.parametrize(
    ("network", "why"),
    [
        ({"exact": 2}, "have proved exact arithmetic: 2, and a task needs 3"),
        ({"trainers": [RefusedError("no such service")]}, "no trainer offers"),
        ({"trainers": []}, "no trainer offers"),
        ({"trainers": [UNWILLING]}, "would take the job in any precision"),
    ],
)
def test_a_network_that_cannot_serve_exact(requester, examples, network, why):
    falls_back(requester(**network), examples, why)


def test_a_collaborative_job_needs_all_of_its_trainers(requester, examples):
    node = requester(trainers=(WILLING, NOT_IN_EXACT))
    falls_back(node, examples, "needs 2 trainers, and exact arithmetic is offered by 1", trainers=2)


def test_a_model_of_another_family(requester, examples, gpt2):
    falls_back(requester(gpt2), examples, "it is a gpt2 model")


def test_weights_in_a_type_that_float32_does_not_hold(requester, examples, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "wide")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"].astype("float64")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    falls_back(requester(folder), examples, "its model.norm.weight is not in float32")


def test_a_recheck_needs_this_machine_proved_and_an_eval_file_does_not(
    requester, examples, monkeypatch
):
    monkeypatch.setenv(BACKEND_VARIABLE, "abacus")
    node = requester()
    falls_back(node, examples, "--recheck repeats the audit on a machine", recheck=True)

    job, _ = node.collect(node.quote(examples, precision=AUTO, eval_file=str(examples)))
    assert job.spec.recipe.precision == "exact" and job.result.evaluation.rows == 100


def test_an_exact_job_answers_though_transformers_counts_its_weights_otherwise(
    requester, examples, llama, tmp_path
):
    folder = shutil.copytree(llama, tmp_path / "tied")  # It also stores an output layer.
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    node = requester(folder)
    job = node.quote(examples, precision=AUTO)
    JobFolder(node.home, job.id).split(job.plan, bytes(32))
    job, _ = node.collect(job)

    sample = trio.run(node.role.final_eval.sample, job)
    assert job.spec.recipe.precision == "exact" and sample.before != sample.after


def test_a_weaker_pool_is_used_only_if_asked_for_and_then_with_a_warning(requester, examples):
    node, why = requester(ordinary=12, exact=7), "only 7 of the model's 12 verifiers check exact"
    usual, asked = (node.quote(examples, precision=x) for x in (AUTO, EXACT))

    assert usual.spec.recipe.precision == "float32" and why in usual.quote.why_precision
    assert not [note for note in usual.quote.notes if why in note]
    assert asked.spec.recipe.precision == "exact" and why in asked.quote.notes[-1]


def test_a_precision_that_was_asked_for_is_kept(requester, examples):
    job = requester().quote(examples, precision=PrecisionChoice.FLOAT32)
    assert (job.spec.recipe.precision, job.quote.why_precision) == ("float32", "it was asked for")


def test_a_models_config_stays_text_in_the_card(requester, examples, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "odd")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"mscale": "![a](x)<b>"}))
    node = requester(folder)
    _, result = node.collect(node.quote(examples, precision=AUTO))

    assert r"sets mscale to !\[a\](x)\<b\>." in (result / "README.md").read_text()


def test_only_a_new_request_with_no_precision_is_auto():
    given = {"data_file": "rows", "model": "m"}
    stored_by_the_release = encode(JobRequest("rows", "m"))
    assert b"precision" not in stored_by_the_release
    assert decode(stored_by_the_release, JobRequest).precision == "float32"
    for named, expected in (({}, "auto"), ({"precision": "float32"}, "float32")):
        request = from_json(with_new_defaults(given | named), JobRequest)
        assert decode(encode(request), JobRequest).precision == expected


@pytest.mark.parametrize(
    ("exact", "ordinary", "why"),
    [
        (seats(3), seats(3), None),
        (seats(3), seats(2), None),
        (seats(8), seats(12), None),
        (seats(7), seats(12), "only 7 of"),
        (seats(100, first=12), seats(12), "only 0 of"),  # One person buys the exact pool.
        (seats(7), seats(9), None),
        (seats(6), seats(7), "too few for an appeal"),
    ],
)
def test_the_exact_pool_must_be_about_as_strong(exact, ordinary, why):
    found = precision.why_weaker(exact, ordinary, DEVNET_RULES)
    assert why in found if why else found is None


@pytest.mark.parametrize(
    ("answers", "by_default", "allowed"),
    [
        ({WILLING: 2, NOT_IN_EXACT: 2, UNWILLING: 9}, True, True),
        ({WILLING: 2, NOT_IN_EXACT: 3}, True, False),
        ({WILLING: 1, NOT_IN_EXACT: 9}, False, True),
    ],
)
def test_by_default_a_job_keeps_half_of_its_trainers(answers, by_default, allowed):
    assert (
        precision.why_not_trainers(Counter(answers), 1, by_default=by_default) is None
    ) == allowed


async def test_lost_inquiries_are_repeated_and_silent_trainers_left_out(autojump_clock):
    answers = [[None, WILLING], [UnreachableError(), NOT_IN_EXACT], RefusedError(), None, None]
    counted = await precision.ask_trainers(messenger_of(answers), list("01234"), None, 1)

    assert counted == {WILLING: 1, NOT_IN_EXACT: 2}
    assert trio.current_time() == precision.INQUIRY_TIMEOUT_S


async def test_a_silent_trainer_delays_no_choice_that_it_cannot_change(autojump_clock):
    counted = await precision.ask_trainers(messenger_of([WILLING, None]), ["0", "1"], None, 1)
    assert (counted, trio.current_time()) == ({WILLING: 1}, 0)
