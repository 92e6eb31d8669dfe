// A long or collaborative job's tasks, round by round.

import * as format from "./format.js";
import * as ui from "./parts.js";
import * as wording from "./wording.js";

const TONES = { used: "good", "under way": "live", rejected: "bad" };

export const hasManyTasks = (job) => job.trainers * job.planned_rounds > 1;

export function roundsCard(job) {
  if (!hasManyTasks(job) || !job.rounds.length) return null;
  const failure = ({ trainer, how }) => ui.note(ui.name(trainer), `: ${wording.failure(how)}`);
  const row = (round, shard) => [
    [round.round, job.trainers > 1 && ui.note(`shard ${shard.shard}`)],
    shard.trainer && ui.trainerLink(shard.trainer),
    [
      ui.badge(TONES[shard.fate] ?? "warn", format.capital(shard.fate)),
      shard.why_left_out && ui.note(`Left out: ${shard.why_left_out}.`),
      shard.failed.map(failure),
    ],
    round.adapter && format.count(round.step),
    round.loss === null ? null : format.loss(round.loss),
  ];
  const rows = job.rounds.flatMap((round) => round.shards.map((shard) => row(round, shard)));
  const done = job.rounds.filter((round) => round.adapter).length;
  return ui.card(
    "rounds",
    "Rounds",
    `${done} of ${job.planned_rounds} have a checkpoint`,
    ui.table(["Round", "Trainer", "Its work", "Step>", "Held-out loss>"], rows),
    done > 0 && ui.command(`peertune download ${job.job} --checkpoint ${done}`),
  );
}
