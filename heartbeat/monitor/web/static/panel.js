// The panel beside the map, which shows one worker or one incident.

import { $, badge, h } from "./dom.js";
import { clock, seconds } from "./words.js";

let shown = null;
let opener = null;

// With no id it closes, and the reader is put back where they were.
export function showPanel(id) {
  const covered = !$("fleet").offsetParent; // On a narrow screen the panel takes the place of the map.
  if (!shown && !id) return;
  if (!shown) opener = { element: document.activeElement, top: scrollY };
  shown = id;
  for (const panel of document.querySelectorAll(".panel")) panel.hidden = panel.id !== id;
  document.body.classList.toggle("with-panel", !!id);
  if (!id) {
    if (covered) scrollTo(0, opener.top);
    const stands = opener.element?.isConnected && opener.element !== document.body;
    return (stands ? opener.element : $("headline")).focus({ preventScroll: true });
  }
  if (!$("fleet").offsetParent) scrollTo(0, 0);
  $(id).focus({ preventScroll: true });
}

export function eventRow(event, subject = "") {
  const what = event.state && event.kind !== "flag" && event.kind !== "gone" ? badge(event.state) : h("span", { class: "badge" }, event.kind);
  const flags = event.kind === "flag" && (event.flags.join(", ") || "none");
  const words = h("span", {}, subject && h("b", {}, `${subject}: `), flags || event.reason);
  return h("li", {}, h("time", {}, clock(seconds(event.time))), what, words);
}
