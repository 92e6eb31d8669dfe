// A job's lines, sorted into its loss curve and the events around it.

export class Timeline {
  constructor() {
    this.seen = 0;
    this.ended = false;
    this.events = []; // Each run of steps is one event.
    this.points = []; // Less those of trainers who failed.
    this.reached = new Map(); // By the kind of line, when the present task last wrote one.
  }

  add({ lines, ended }) {
    for (const line of lines) {
      if (line.steps_done === null) this.addEvent(line);
      else this.addStep(line);
    }
    this.seen += lines.length;
    this.ended = ended;
  }

  addEvent({ kind, text, time, resumes_from: from }) {
    if (kind === "posted") this.reached.clear();
    if (from !== null) this.points = this.points.filter((point) => point.step <= from);
    this.reached.set(kind, time);
    this.events.push({ kind, text, time });
  }

  addStep({ steps_done: step, loss, text, time }) {
    if (this.events.at(-1)?.kind === "step") this.events.pop();
    this.events.push({ kind: "step", text, time });
    if (step <= this.points.at(-1)?.step) return; // A trainer may report in any order.
    this.points.push({ step, loss });
  }
}
