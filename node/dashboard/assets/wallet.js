// What the node has, what it has staked, and what each task earned or cost it.

import { outcomeBadge } from "./audit.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import * as ui from "./parts.js";

const SHOWN_TASKS = 100;

export function walletView({ data: { wallet } }) {
  const owed =
    wallet.withdrawable_wei > 0 && `and ${format.coins(wallet.withdrawable)} to withdraw`;
  const entry =
    wallet.entry_fee_wei > 0 && `after an entry fee of ${format.coins(wallet.entry_fee)}`;
  return html(
    "div.stack",
    ui.heading("Wallet", html("span.name.whole", wallet.address)),
    ui.tiles(
      ["Balance", ui.money(wallet.balance), owed || "in the chain's coin"],
      ["Earned", ui.money(wallet.earned), "from others' tasks, before gas"],
      ["Spent", ui.money(wallet.spent), "on its own jobs, before gas"],
      [
        "Staked",
        ui.money(wallet.staked),
        entry || `in ${format.counted(wallet.stakes.length, "pool")}`,
      ],
      ["In open tasks", ui.money(wallet.in_open_tasks), "escrows and bonds"],
    ),
    tasksCard(wallet.tasks),
    stakesCard(wallet.stakes),
  );
}

function signed(decimal) {
  const tone = Number(decimal) > 0 ? "good" : "plain";
  return html(
    "b.signed",
    { "data-tone": tone },
    tone === "good" && "+",
    ui.money(decimal, format.evenCoins),
  );
}

function tasksCard(tasks) {
  const shown = tasks.slice(-SHOWN_TASKS).reverse();
  const item = (each) =>
    html("span", html("span.note", `${format.words(each.kind)} `), ui.money(each.amount));
  const row = (task) => [
    html("span.name", { title: task.task }, format.taskName(task.task)),
    format.capital(task.role),
    task.outcome ? outcomeBadge(task.outcome) : ui.badge("live", "Open"),
    task.items.length ? html("div.items", task.items.map(item)) : null,
    signed(task.net),
  ];
  return ui.card(
    "tasks",
    "Task by task",
    shown.length < tasks.length && `The last ${shown.length} of ${format.count(tasks.length)}`,
    shown.length
      ? ui.table(["Task", "Role", "Outcome", "Paid and received", "Net>"], shown.map(row))
      : ui.note("This node has not taken part in a task yet."),
  );
}

function stakesCard(stakes) {
  const condition = (stake) => {
    if (stake.seated) return ui.badge("good", "Seated");
    if (!stake.free_in_s) return ui.badge("plain", "Unbonded");
    return ui.badge("warn", `Free in ${format.duration(stake.free_in_s)}`);
  };
  const row = (stake) => [
    html("span.prose", format.capital(stake.for)),
    condition(stake),
    ui.money(stake.amount),
  ];
  return ui.card(
    "stakes",
    "Stakes",
    null,
    stakes.length
      ? ui.table(["For", "State", "Amount>"], stakes.map(row))
      : [
          ui.note("Nothing is staked. To earn, run the node as a trainer, a verifier or both."),
          ui.command("peertune node --trainer --verifier"),
        ],
  );
}
