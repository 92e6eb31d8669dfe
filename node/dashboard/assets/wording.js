// Plain words for the codes and figures in a task's JSON. The commands' are in cli/wording.py.

import { count, words } from "./format.js";

const PAID_IN = new Map([
  ["budget", "Budget, held until the verdict"],
  ["bond", "Bond, as a guarantee"],
  ["appeal bond", "Bond for an appeal"],
  ["deposit", "Deposit for a dispute"],
  ["penalty: outvoted", "Cost of a lost dispute"],
  ["penalty: absent", "Penalty for not voting"],
  ["penalty: lazy", "Penalty for voting without checking"],
  ["penalty: lied", "Penalty for a false vote"],
]);
const PAID_OUT = new Map([
  ["base", "Winning bid"],
  ["bonus", "Bonus for a lower loss"],
  ["bond", "Bond returned"],
  ["fee", "Fee for checking"],
  ["refund", "Unspent budget"],
  ["compensation", "Compensation"],
  ["appeal_bond", "Rest of an appeal's or a dispute's deposit"],
  ["burn", "Destroyed, so that nobody gains it"],
  ["dispute_fee", "Fee for checking a disputed claim"],
]);
const OUTCOMES = new Map([
  ["undecided", "No verdict"],
  ["undrawn", "Audit never started"],
  ["withheld", "Work not handed over"],
  ["malformed", "Malformed adapter"],
  ["forged", "Not trained as agreed"],
  ["unhelpful", "Loss fell too little"],
  ["accepted", "Accepted"],
  ["cancelled", "Cancelled"],
  ["expired", "No trainer took it"],
]);
const LAPSES = new Map([
  ["timed_out", "Missed its deadline"],
  ["stalled", "Stopped answering"],
]);
const JUDGEMENTS = new Map([
  ["paid", "Paid"],
  ["unpaid", "Not paid"],
  ["absent", "Penalised for not voting"],
  ["lazy", "Penalised for not checking"],
  ["lied", "Penalised for a false vote"],
]);
// A ballot's largest distance stands for a mismatch that has no size.
const UNMEASURABLE_DISTANCE = 16_777;

export const deposit = (kind) => PAID_IN.get(kind) ?? kind;
export const payment = (purpose) => PAID_OUT.get(purpose) ?? purpose;
export const movement = ({ kind, amount }) => (Number(amount) < 0 ? deposit : payment)(kind);
export const outcome = (code) => OUTCOMES.get(code) ?? code;
export const failure = (code) => LAPSES.get(code) ?? OUTCOMES.get(code) ?? words(code);
export const vote = (code) => (code === "undecided" ? "Could not check" : outcome(code));
export const judgement = (code) => JUDGEMENTS.get(code) ?? code;

/** How a verifier's result compares with the trainer's. A distance of 1 is the tolerance. */
export function distance(share) {
  if (share >= UNMEASURABLE_DISTANCE) return "Does not match";
  if (share > 1) {
    return `Does not match: off by ${count(Math.ceil(10 * share) / 10)} times the tolerance`;
  }
  if (share === 0) return "Matches exactly";
  const room = 1 / share;
  if (room < 1.1) return "Matches, with almost no room to spare";
  const shown = room >= 10 ? Math.floor(room) : Math.floor(10 * room) / 10;
  return `Matches, with ${count(shown)} times the room to spare`;
}
