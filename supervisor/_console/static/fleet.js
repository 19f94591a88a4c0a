// The fleet: counts by status, figures over time, and the gates.

import { get, poll } from "./api.js";
import { chart } from "./chart.js";
import { fill, h, refill } from "./dom.js";
import * as format from "./format.js";
import { STATUSES, empty, facts, loading, panel, sessionsAddress, trouble } from "./widgets.js";

const SPANS = { "5m": "5 min", "1h": "Hour", "24h": "Day", "7d": "Week" };
const RARE = ["cancelled", "suspended", "idle"];

export function fleetScreen({ root, query, signal }) {
  const chosen = Object.hasOwn(SPANS, query.span) ? query.span : null;
  const spans = h("nav.segments", { "aria-label": "Time span" });
  const tiles = h("div.tiles");
  const charts = h("div.charts", loading());
  const below = h("div.machinery");
  fill(root, h("header.heading", h("h1", "Fleet"), spans), tiles, charts, below);

  let span = chosen;
  poll({ signal, seconds: 1, onError: (error) => refill(charts, trouble(error)) }, async () => {
    span ??= await shortestSpanWithEndings();
    const figures = await get("api/fleet", { span });
    const { counts, statistics } = figures;
    refill(
      spans,
      Object.keys(SPANS).map((each) => spanLink(each, span)),
    );
    refill(
      tiles,
      STATUSES.filter((each) => counts[each] || !RARE.includes(each)).map((each) => tile(each, counts)),
    );
    refill(charts, Object.keys(counts).length ? chartsOf(figures) : noSessions());
    refill(below, statistics ? [gates(statistics.gates), pace(statistics)] : noSupervisor());
  });
}

/** So that last night's batch shows something. */
async function shortestSpanWithEndings() {
  for (const span of Object.keys(SPANS)) {
    const { periods, counts } = await get("api/fleet", { span });
    const hasEndings = periods.some((each) => each.completed + each.failed + each.limited + each.cancelled);
    if (hasEndings || counts.running) return span;
  }
  return "5m";
}

function spanLink(span, current) {
  return h("a", { href: `#/?span=${span}`, "aria-current": span === current && "true" }, SPANS[span]);
}

function tile(status, counts) {
  return h(
    "a.panel.tile",
    { href: sessionsAddress({ status }) },
    h("span.key", { "data-status": status }, format.capital(status)),
    h("span.figure", format.number(counts[status] ?? 0)),
  );
}

function chartsOf({ periods, every }) {
  return [
    chart({ title: "Completed", series: ["completed"], tell: format.number, periods, every }),
    chart({ title: "Cost of those that ended", series: ["cost"], tell: format.money, periods, every }),
    chart({ title: "Errors", series: ["failed", "limited"], tell: format.number, periods, every }),
  ];
}

function gates(all) {
  if (!all.length) return panel("Gates", h("p.muted", "No model has been called yet."));
  return panel("Gates", h("ul.gates", all.map(gate)));
}

function gate(each) {
  const [status, word, why] = stateOf(each);
  const resumes =
    each.resumes_in >= 1 ? ` The next goes in ${format.duration(Math.round(each.resumes_in))}.` : "";
  return h(
    "li",
    h(
      "div.about",
      h("p", h("span.id", each.model), h("span.badge", { "data-status": status }, word)),
      h("p.muted", why, resumes),
    ),
    facts(
      [
        ["In flight", format.number(each.in_flight)],
        ["Held", format.number(each.queued)],
        ["Pace", each.rate === null ? "free" : `${format.number(each.rate)}/s`],
      ],
      "dl.stats",
    ),
  );
}

/** The status whose colour it takes, a word, and a sentence. */
function stateOf({ breaker, waiting_for, queued, rate }) {
  const waiting = waiting_for && `Calls are waiting for ${waiting_for}.`;
  if (breaker === "open")
    return ["failed", "model down", waiting ?? "Calls are held until the model answers."];
  if (waiting || queued) return ["waiting", "holding", waiting ?? "Calls are waiting for their turn."];
  if (rate !== null) return ["running", "pacing", "Calls are spaced out, to keep within the model’s limit."];
  return ["completed", "clear", "Calls go straight through."];
}

function pace(statistics) {
  return panel(
    "This supervisor",
    facts(
      [
        ["Steps/s", format.number(statistics.steps_per_second)],
        ["Tokens/s", format.compact(Math.round(statistics.tokens_per_second))],
        ["Spent", format.money(statistics.cost)],
        ["Tokens", format.compact(format.tokens(statistics.usage))],
        ["Retries", format.number(statistics.retries)],
        ["Restarts", format.number(statistics.restarts)],
      ],
      "dl.stats",
    ),
  );
}

function noSessions() {
  const command = h("code", 'creche submit AGENT "Hello"');
  return empty("No sessions yet", "Start one with ", command, " or ", h("code", "POST /api/sessions"), ".");
}

function noSupervisor() {
  return panel("Gates", h("p.muted", "This server runs no agents. Gates belong to the processes that do."));
}
