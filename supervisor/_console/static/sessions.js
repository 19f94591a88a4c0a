// The list of sessions: filters, a search, pages, and failures by cause. The address holds all the choices.

import { get, poll } from "./api.js";
import { fill, h, refill, visible } from "./dom.js";
import * as format from "./format.js";
import { STATUSES, badge, empty, loading, sessionLink, sessionsAddress, since, trouble } from "./widgets.js";

const PAGE = 50;
const FILTERS = ["status", "agent", "group", "reason", "parent", "prefix", "text"];

export function sessionsScreen({ root, query, signal }) {
  const filters = Object.fromEntries(FILTERS.map((name) => [name, query[name]]));
  const causes = h("div.causes");
  const list = h("div", loading());
  fill(
    root,
    h("header.heading", h("h1", "Sessions")),
    searchForm(filters, signal),
    chips(filters),
    causes,
    list,
  );

  const onError = (error) => refill(list, trouble(error));
  // A search reads whole conversations, so once it has its answer it is not made again.
  const listing = new AbortController();
  poll({ signal: AbortSignal.any([signal, listing.signal]), seconds: 2, onError }, async () => {
    // The index keeps the ids with one prefix together, but not by age.
    const order = { newest_first: !filters.prefix, after: query.after, limit: PAGE };
    const page = await get("api/sessions", { ...filters, ...order });
    refill(
      list,
      page.sessions.length ? table(page.sessions) : nothing(filters, page),
      pager(page, filters, query),
    );
    if (filters.text) listing.abort();
  });

  const isNarrowed = FILTERS.some((name) => filters[name] && name !== "status");
  if (["failed", "limited"].includes(filters.status) && !isNarrowed) {
    poll({ signal, seconds: 5, onError }, async () => {
      const all = await get("api/failures");
      refill(causes, all.filter((each) => each.status === filters.status).map(cause));
    });
  }
}

function searchForm(filters, signal) {
  const box = (name, label) =>
    h("input", { name, value: filters[name], placeholder: label, "aria-label": label });
  const words = h("input.words", {
    type: "search",
    value: filters.text ?? filters.prefix,
    placeholder: "Search",
    "aria-label": "Search",
    "aria-keyshortcuts": "/",
  });
  const where = h(
    "select",
    { "aria-label": "Search in" },
    h("option", { value: "prefix" }, "ID starts with"),
    h("option", { value: "text", selected: Boolean(filters.text) }, "Text contains"),
  );

  function submit(event) {
    event.preventDefault();
    const typed = Object.fromEntries(new FormData(event.target));
    const search = { prefix: null, text: null, [where.value]: words.value.trim() };
    location.hash = sessionsAddress({ ...filters, ...typed, ...search });
  }

  function focusOnSlash(event) {
    if (event.key !== "/" || event.target.matches("input, textarea, select")) return;
    event.preventDefault();
    words.focus();
  }

  document.addEventListener("keydown", focusOnSlash, { signal });
  const controls = [where, words, box("agent", "Agent"), box("group", "Group"), h("button", "Search")];
  return h("form.search", { role: "search", onsubmit: submit }, controls);
}

function chips(filters) {
  const statusChip = (status) => {
    const href = sessionsAddress({ ...filters, status, reason: null });
    const isCurrent = (filters.status ?? null) === status;
    return h("a.chip", { href, "aria-current": isCurrent && "true" }, format.capital(status ?? "all"));
  };
  const removable = (name) => {
    const href = sessionsAddress({ ...filters, [name]: null });
    return h("a.chip", { href, "aria-current": "true", title: "Remove" }, `${name}: ${filters[name]} ×`);
  };
  const others = ["reason", "parent"].filter((name) => filters[name]);
  return h(
    "nav.chips",
    { "aria-label": "Status" },
    [null, ...STATUSES].map(statusChip),
    others.map(removable),
  );
}

function cause({ status, reason, count, sampled, errors }) {
  const wording = (each) =>
    h("li", h("span.share", `${each.count}×`), sessionLink(each.session_id, each.error));
  return h(
    "section.panel.cause",
    h("h2", h("a", { href: sessionsAddress({ status, reason }) }, reason ?? "unknown")),
    h("p.figure", format.number(count)),
    h("ul", errors.map(wording)),
    sampled < count && errors.length > 0 && h("p.muted", `Among the newest ${sampled}.`),
  );
}

function table(sessions) {
  const heads = [
    h("th", "Session"),
    h("th.status", "Status"),
    h("th.detail", "Detail"),
    h("th.agent", "Agent"),
    h("th.amount.tokens", "Tokens"),
    h("th.amount", "Cost"),
    h("th.amount.updated", "Updated"),
  ];
  return h("div.panel.flush", h("table.sessions", h("thead", h("tr", heads)), h("tbody", sessions.map(row))));
}

function row(session) {
  const detail = detailOf(session);
  return h(
    "tr",
    h("td.name", sessionLink(session.id)),
    h("td.status", badge(session.status)),
    h("td.detail", { title: visible(detail) }, detail),
    h("td.agent", session.agent, session.group ? h("span.muted", ` · ${session.group}`) : null),
    h("td.amount.tokens", format.compact(format.tokens(session.usage))),
    h("td.amount.cost", format.money(session.cost)),
    h("td.amount.updated", since(session.updated)),
  );
}

function detailOf({ waits, reason, error, parent, metadata }) {
  if (waits.length) return waits.map((wait) => wait.prompt || `${wait.kind} ${wait.name ?? ""}`).join("; ");
  if (error) return `${reason}: ${error}`;
  if (reason) return reason;
  if (parent) return `Subagent of ${parent}`;
  const texts = Object.values(metadata).filter((value) => typeof value === "string");
  return format.cut(texts.join(" · "), 300);
}

function nothing(filters, page) {
  if (page.next) return empty("Nothing so far", "Search further to look at older sessions.");
  if (!Object.values(filters).some(Boolean))
    return empty("No sessions", "They appear here as they are submitted.");
  return empty("No session matches", h("a", { href: sessionsAddress({}) }, "Clear the filters"));
}

function pager(page, filters, query) {
  const link = (label, after) => h("a.button", { href: sessionsAddress({ ...filters, after }) }, label);
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    h("span.muted", filters.text ? `Searched ${format.plural(page.searched, "session")}.` : null),
    query.after ? link("First page", null) : null,
    page.next ? link(filters.text ? "Search further" : "Next page", page.next) : null,
  );
}
