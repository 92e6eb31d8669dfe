"""Does hardware noise convict? Honest runs, each audited by two machines unlike the trainer's."""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import torch
import transformers

from node.worker.compute.exact.cpu.targets import instruction_sets
from protocol.hashing import digest
from protocol.task import Precision
from tests.benchmarks.common import add_size_options, finish, say
from tests.benchmarks.honest import work
from tests.benchmarks.honest.cases import plan_cases
from tests.benchmarks.honest.figures import Outcome, summarise
from tests.benchmarks.honest.machines import Processes


def run_case(processes, case):
    with tempfile.TemporaryDirectory() as folder:
        bench = work.TravellingWorkbench(folder, case.model, case.data_file, **case.settings)
        result = processes.run(case.trainer, work.train, bench)
        seed = digest("honest audit", case.settings["seed"])
        audits = [processes.run(each, work.audit, bench, result, seed) for each in case.verifiers]
        control = None
        if not case.diverging and case.settings["batch_size"] > 1:
            native = dataclasses.replace(case.trainer, kernels="native", threads=1)
            if native.exact_backend:
                native = dataclasses.replace(native, exact_backend=instruction_sets()[0])
            control = processes.run(native, work.check_with_a_row_missing, bench, result)
    return Outcome(case, result.commitment.steps_done < bench.spec.steps, audits, control)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=500)
    parser.add_argument("--only", default="", help='part of a kind\'s name, such as "tiny"')
    add_size_options(parser, [each.value for each in Precision])
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)

    outcomes = []
    with tempfile.TemporaryDirectory() as folder, Processes() as processes:
        cases = plan_cases(Path(folder), options.seed, torch.cuda.is_available())
        cases = [case for case in cases if case.settings["precision"] in options.precision]
        cases = [case for case in cases if options.all_samples or not case.is_extra]
        cases = [case for case in cases if options.only in case.kind]
        if not cases:
            parser.error(f"no kind of case has {options.only!r} in its name")
        for number, case in enumerate(cases, start=1):
            outcome = run_case(processes, case)
            outcomes.append(outcome)
            say(
                f"{number}/{len(cases)} {case.kind}, rate {case.settings['learning_rate']:g}: "
                f"{sum(audit.slow_steps for audit in outcome.audits)} slow steps, "
                f"witnesses {outcome.witness_gap} apart, "
                f"gains {outcome.gain_gap_ppm} ppm; {outcome.convictions} convicted"
            )
    finish(summarise(outcomes))


main()
