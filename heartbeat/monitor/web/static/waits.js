// Who waits for whom. The daemon folds the ranks into columns of boxes, with the culprit first.

import { ask } from "./api.js";
import { h, mark } from "./dom.js";
import { link } from "./place.js";
import { foldedStacks, stacksBox } from "./stacks.js";
import { count } from "./words.js";

const AGAIN_AFTER = 5000;

function box(group, { state, where, count: ranks, names, examples }) {
  return h(
    "li",
    {},
    h(
      "a",
      { class: "tile", href: link({ group, worker: examples[0], incident: "" }) },
      mark(state),
      h("b", {}, ranks > 1 ? count(ranks, "rank") : names),
      ranks > 1 && h("small", {}, names),
      h("small", {}, where || state),
    ),
  );
}

export function chain(group, columns) {
  const arrow = (sign, words) => h("span", { class: "arrow" }, h("b", { "aria-hidden": "true" }, sign), words);
  const column = ({ circle, boxes }, index) =>
    h(
      "div",
      {},
      circle ? arrow("⇄", "wait for each other") : index > 0 && arrow("←", "waited for by"),
      h("ul", {}, boxes.map((one) => box(group, one))),
    );
  return columns.length > 0 && h("div", { class: "waits", role: "group", "aria-label": "Who waits for whom" }, columns.map(column));
}

const live = new Map();

// The chain of a group that hangs now, as last heard. It asks again when the group has changed, and calls `redraw`.
export function liveChain({ name, since, waiting }, redraw) {
  if (live.get(name)?.since !== since) live.set(name, { since, columns: [], stacks: stacksBox() });
  const known = live.get(name);
  if (!known.busy && (known.waiting !== waiting || performance.now() > known.due)) {
    Object.assign(known, { busy: true, waiting });
    ask("waits", { group: name }, 30)
      .then((columns) => {
        const first = !known.columns.length;
        known.columns = columns;
        if (first) known.stacks.offer("Compare stacks", "folded-stacks", () => sample(name, known.columns), foldedStacks);
        redraw();
      })
      .catch(() => {}) // The banner tells of a lost daemon.
      .finally(() => Object.assign(known, { busy: false, due: performance.now() + AGAIN_AFTER + waiting }));
  }
  return known;
}

// A few ranks of each box. One that no agent has seen has no state, and no stacks.
function sample(group, columns) {
  const boxes = columns.flatMap((column) => column.boxes).filter((one) => one.state);
  return [["group", group], ...boxes.flatMap((one) => one.examples.map((name) => ["worker", name]))];
}

export function forgetChainsExcept(names) {
  for (const name of live.keys()) if (!names.includes(name)) live.delete(name);
}
