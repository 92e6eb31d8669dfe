// What the node has, what it has staked, and what each task earned or cost it.

import { outcomeBadge } from "./audit.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import * as ui from "./parts.js";
import * as wording from "./wording.js";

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
      ["Balance", ui.money(wallet.balance), owed || "coins, ready to spend"],
      ["Earned", ui.money(wallet.earned), "from others' tasks, before transaction fees"],
      ["Spent", ui.money(wallet.spent), "on its own jobs, before transaction fees"],
      [
        "Staked",
        ui.money(wallet.staked),
        entry || `locked in ${format.counted(wallet.stakes.length, "deposit")}`,
      ],
      ["In open tasks", ui.money(wallet.in_open_tasks), "budgets and bonds, until verdicts"],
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
    html("span", html("span.note", `${wording.movement(each)} `), ui.money(each.amount));
  const row = (task) => [
    html("span.name", { title: task.task }, format.taskName(task.task)),
    format.capital(task.role),
    task.outcome ? outcomeBadge(task.outcome) : ui.badge("live", "Not settled"),
    task.items.length ? html("div.items", task.items.map(item)) : null,
    signed(task.net),
  ];
  return ui.card(
    "tasks",
    "Task by task",
    shown.length < tasks.length && `The last ${shown.length} of ${format.count(tasks.length)}`,
    shown.length
      ? ui.table(["Task", "Role", "Outcome", "Paid and received", "Net coins>"], shown.map(row))
      : ui.note("This node has not taken part in a task yet."),
  );
}

function stakesCard(stakes) {
  const condition = (stake) => {
    if (stake.seated) return ui.badge("good", "Active");
    if (!stake.free_in_s) return ui.badge("plain", "Unlocked");
    return ui.badge("warn", `Unlocks in ${format.duration(stake.free_in_s)}`);
  };
  const row = (stake) => [
    html("span.prose", format.capital(stake.for)),
    condition(stake),
    ui.money(stake.amount),
  ];
  return ui.card(
    "stakes",
    "Stakes",
    "Deposits, locked to serve as trainer or verifier",
    stakes.length
      ? ui.table(["For", "State", "Coins>"], stakes.map(row))
      : [
          ui.note("Nothing is staked. To earn, run the node as a trainer, a verifier or both."),
          ui.command("peertune node --trainer --verifier"),
        ],
  );
}
