// One session: its timeline as it grows, what it waits for, and the means to steer it.

import { me, signature } from "./account.js";
import { get, path, poll, post } from "./api.js";
import { ApprovalCard, QuestionCard } from "./cards.js";
import { fill, h, refill } from "./dom.js";
import * as format from "./format.js";
import { Timeline } from "./timeline.js";
import * as ui from "./widgets.js";

const UNFINISHED = ["queued", "running", "waiting", "suspended"];
const MOST_SUBAGENTS = 20;

export function sessionScreen(id, { root, signal }) {
  const view = new SessionView(id, () => refresh());
  fill(root, ui.loading());

  function onError(error) {
    const back = h("a", { href: "#/sessions" }, "See all sessions");
    refill(root, error.status === 404 ? ui.empty("There is no such session", back) : ui.trouble(error));
  }

  const refresh = poll({ signal, seconds: 1, onError }, async () => {
    await view.update();
    if (!root.contains(view.element)) fill(root, view.element);
  });
}

class SessionView {
  #id;
  #address;
  #refresh;
  #timeline;
  #created; // It tells this session from a later one with its id.
  #lastNumber = null;
  #asked = new Map(); // The record's `asked` entries, by the approval's id.
  #cards = new Map();
  #hasSubagents = false;
  #untakenKey = "[]"; // The posts that no runner has taken, as JSON.

  #status = h("div.state");
  #cancel = ui.button(".danger-outline", "Cancel run…", () => this.#confirmCancel());
  #recorded = h("ol.timeline");
  #untaken = h("ol.timeline");
  #progress = h("div.progress");
  #requests = h("div.cards");
  #facts = h("div");
  #subagents = h("div");

  constructor(id, refresh) {
    this.#id = id;
    this.#address = path`api/sessions/${id}`;
    this.#refresh = refresh;
    this.#timeline = new Timeline(id);
    const crumb = h("a.crumb", { href: "#/sessions" }, "Sessions");
    const story = [
      this.#recorded,
      this.#untaken,
      this.#progress,
      this.#requests,
      !me.read_only && this.#mailForm(),
    ];
    this.#requests.addEventListener("settled", refresh);
    this.element = h(
      "div",
      crumb,
      h("header.heading", h("h1.id", id), this.#status, this.#cancel),
      h("div.session", h("div.story", story), h("aside", this.#facts, this.#subagents)),
    );
  }

  async update() {
    let page;
    do {
      page = await get(`${this.#address}/record`, { after: this.#lastNumber });
      if (this.#lastNumber !== null && page.session.created !== this.#created) return location.reload();
      this.#created = page.session.created;
      keepingToTheEnd(() => this.#addEntries(page.entries));
    } while (page.more && page.entries.at(-1).number !== null);

    const { session } = page;
    refill(
      this.#status,
      ui.badge(session.status),
      session.reason !== session.status && h("span.muted", session.reason),
    );
    this.#cancel.hidden = me.read_only || !UNFINISHED.includes(session.status);
    refill(this.#progress, progressOf(session));
    refill(this.#facts, factsOf(session));
    await this.#showRequests(session.waits.filter((wait) => wait.session_id === this.#id));
    if (this.#hasSubagents) await this.#showSubagents();
  }

  #addEntries(entries) {
    for (const entry of entries.filter((each) => each.number !== null)) {
      this.#recorded.append(...this.#timeline.itemsFor(entry));
      this.#lastNumber = entry.number;
      if (entry.kind === "asked") this.#asked.set(entry.details.approval, entry);
      if (entry.details.delegated) this.#hasSubagents = true;
    }
    const untaken = entries.filter((entry) => entry.number === null);
    const key = JSON.stringify(untaken);
    if (key === this.#untakenKey) return;
    this.#untakenKey = key;
    fill(
      this.#untaken,
      untaken.map((entry) => this.#timeline.itemsFor(entry)),
    );
  }

  async #showRequests(waits) {
    const keys = new Set();
    for (const wait of waits) {
      const asked = wait.kind === "approval" && this.#asked.get(wait.name);
      if (!asked && !(wait.kind === "signal" && wait.prompt)) continue;
      const key = QuestionCard.keyOf(wait);
      keys.add(key);
      if (this.#cards.has(key)) continue;
      const approval = asked && {
        ...wait,
        id: wait.name,
        reason: wait.prompt,
        call: asked.call,
        schema: asked.details.schema,
      };
      this.#cards.set(key, approval ? new ApprovalCard(approval) : new QuestionCard(wait));
      this.#requests.append(this.#cards.get(key).element);
    }
    for (const [key, card] of this.#cards) if (!keys.has(key)) await card.settleFromRecord();
  }

  async #showSubagents() {
    const page = await get("api/sessions", { parent: this.#id, newest_first: true, limit: MOST_SUBAGENTS });
    const item = (each) => h("li", ui.sessionLink(each.id, each.agent), ui.badge(each.status));
    const all = page.next && h("a", { href: ui.sessionsAddress({ parent: this.#id }) }, "See them all");
    refill(this.#subagents, ui.panel("Subagents", h("ul.subagents", page.sessions.map(item)), all));
  }

  #mailForm() {
    const text = h("textarea", {
      rows: 2,
      required: true,
      placeholder: "Write to this session",
      "aria-label": "Mail",
    });
    const wake = h("input", { type: "checkbox", checked: true });
    const complaint = h("p.complaint", { role: "alert" });
    let key; // The same while the text is, so that sending again after a lost reply sends nothing twice.
    text.addEventListener("input", () => (key = crypto.getRandomValues(new Uint32Array(3)).join("-")));

    const onsubmit = async (event) => {
      event.preventDefault();
      try {
        await post(`${this.#address}/mail`, { text: text.value, wake: wake.checked, key });
        text.value = "";
        fill(complaint);
        this.#refresh();
      } catch (error) {
        fill(complaint, format.capital(error.message));
      }
    };
    const actions = h(
      "div.actions",
      h("label.tick", wake, "Wake it if it is not running"),
      h("button", "Send mail"),
    );
    return h("form.panel.mail", { onsubmit, onkeydown: ui.submitOnControlEnter }, text, complaint, actions);
  }

  async #confirmCancel() {
    const by = await signature();
    if (by === null) return;
    const body = h("p.muted", "It stops for good, with its subagents. What its tools have done stays done.");
    const answer = await ui.dialog({
      title: "Cancel this run?",
      body,
      confirm: "Cancel the run",
      style: ".danger",
    });
    if (answer === null) return;
    await post(`${this.#address}/cancel`, { by }).catch((error) =>
      ui.toast(error.message, { isError: true }),
    );
    this.#refresh();
  }
}

/** Make a change. A reader who has scrolled down to the end of the page stays at its end. */
function keepingToTheEnd(change) {
  const page = document.documentElement;
  const wasAtTheEnd = scrollY > 0 && scrollY + innerHeight > page.scrollHeight - 40;
  change();
  if (wasAtTheEnd) scrollTo(0, page.scrollHeight);
}

function progressOf({ id, status, waits, agent }) {
  if (status === "running") return h("p.loading", "Working…");
  if (status === "queued")
    return h("p.muted", `It is queued for a supervisor that has the agent “${agent}”.`);
  const below = new Set(waits.map((wait) => wait.session_id).filter((each) => each !== id));
  return [...below].map((each) => h("p.muted", "It waits for ", ui.sessionLink(each, "a subagent"), "."));
}

function factsOf(session) {
  const { usage } = session;
  const filterLink = (name) => h("a", { href: ui.sessionsAddress({ [name]: session[name] }) }, session[name]);
  const metadata = ui.fields(session.metadata);
  const details = ui.facts([
    ["Agent", filterLink("agent")],
    ["Model", session.model],
    ["Group", session.group === null ? null : filterLink("group")],
    ["Parent", session.parent === null ? null : ui.sessionLink(session.parent)],
    ["Cost", format.money(session.cost)],
    ["Tokens in", format.number(usage.input_tokens)],
    ["Of those, cached", usage.cached_tokens ? format.number(usage.cached_tokens) : null],
    ["Tokens out", format.number(usage.output_tokens)],
    ["Created", ui.since(session.created)],
    ["Updated", ui.since(session.updated)],
  ]);
  return [ui.panel("Details", details), metadata && ui.panel("Metadata", metadata)];
}
