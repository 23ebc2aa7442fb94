// A worker's stacks. They reveal code, so they need the token, and are taken only when asked for.

import { ask, hasToken, tokenForm } from "./api.js";
import { $, h } from "./dom.js";
import { clock } from "./words.js";

function frame({ function: name, file, line }, location) {
  const place = `${file}:${line}`;
  const own = location && (place === location || place.endsWith(`/${location}`));
  return h("li", { class: own ? "own" : null }, h("b", {}, name), ` ${place}`);
}

function thread({ pid, id, name, holds_gil: gil, frames }, stacks) {
  const { rank, status } = stacks.processes.find((process) => process.pid === pid) ?? {};
  const about = [rank != null && `rank ${rank}`, `process ${pid}`, status, gil && "holds the GIL"].filter(Boolean).join(", ");
  return [
    h("h4", {}, name || `Thread ${id}`, h("span", { class: "quiet" }, ` ${about}`)),
    h("ol", { class: "frames" }, frames.map((one) => frame(one, stacks.location.split(" in rank ")[0]))),
  ];
}

function report(stacks) {
  return h(
    "div",
    {},
    stacks.error && h("p", {}, stacks.error),
    stacks.threads.length > 0 && h("p", { class: "quiet" }, `At ${clock(stacks.time)}, innermost call first.`),
    stacks.threads.flatMap((one) => thread(one, stacks)),
  );
}

export function offerStacks(group, worker) {
  // A box of its own, so that a late answer about another worker lands outside the page.
  const box = h("div");
  const button = (label) => h("button", { type: "button", click: take }, label);
  const form = (why) => box.replaceChildren(h("p", { class: "quiet", role: "status" }, why), tokenForm("Show stacks", take));

  async function take() {
    box.replaceChildren(h("p", { class: "quiet" }, "Taking stacks…"));
    const answer = await ask("stacks", { group, worker }, 60).catch((error) => error);
    if (answer.status === 401) form("That token was refused.");
    else if (answer instanceof Error) box.replaceChildren(h("p", {}, `No stacks: ${answer.message}`), button("Try again"));
    else box.replaceChildren(...answer.map(report), button("Take again"));
  }

  if (hasToken()) box.append(button("Show stacks"));
  else form(["Stacks show code, so they need the daemon's token: its --token-file, or else the file in ", h("code", {}, "$XDG_RUNTIME_DIR/heartbeat/tokens"), " on its host."]);
  $("stacks").replaceChildren(box);
}
