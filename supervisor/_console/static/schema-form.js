// A form for a call's arguments, made from the tool's JSON Schema. The server checks what it gives.

import { parse } from "./api.js";
import { h } from "./dom.js";

const LEFT_OUT = Symbol("left out");

/** `read` gives the arguments, or throws. One whose field was not touched stays exactly as it was. */
export function schemaForm(schema, given) {
  const properties = new Map(Object.entries(schema.properties ?? {}));
  const values = new Map(Object.entries(given));
  const names = [...new Set([...properties.keys(), ...values.keys()])];
  const fields = names.map((name) => {
    const own = simplified(properties.get(name) ?? {}, schema);
    const value = values.has(name) ? values.get(name) : LEFT_OUT;
    return field(name, own, value, schema.required?.includes(name));
  });
  return {
    elements: fields.map((each) => each.element),
    read: () => {
      const entries = fields.map((each) => [each.name, each.read()]);
      return Object.fromEntries(entries.filter(([, value]) => value !== LEFT_OUT));
    },
  };
}

function field(name, schema, value, isRequired) {
  const { control, valueOf } = controlFor(schema, value);
  const untouched = control.value;

  function read() {
    if (control.value === untouched) return value;
    if (control.value === "" && schema.isNullable) return null;
    if (control.value === "" && schema.type !== "string") return LEFT_OUT;
    try {
      return valueOf(control.value);
    } catch {
      throw new Error(`${name} must be ${isNumeric(schema) ? "a number, such as 12.5" : "JSON"}.`);
    }
  }

  const title = h("span", h("code", name), isRequired ? null : h("span.muted", " optional"));
  const help = typeof schema.description === "string" && h("small.muted", schema.description);
  return { name, read, element: h("label.field", title, control, help) };
}

/** The element that edits a value, and the function from its text to JSON. */
function controlFor(schema, value) {
  const json = value === LEFT_OUT || value === null ? "" : JSON.stringify(value, null, 2);
  const choices = schema.type === "boolean" ? [true, false] : schema.enum;
  if (Array.isArray(choices)) {
    const option = (choice) =>
      h("option", { value: JSON.stringify(choice) }, choice?.length ? choice : JSON.stringify(choice));
    const select = h("select", json ? null : h("option", { value: "" }), choices.map(option));
    return withText(select, json, parse);
  }
  if (isNumeric(schema)) return withText(h("input", { inputmode: "decimal" }), json, parse);
  if (schema.type === "string") {
    return withText(h("textarea", { rows: 1 }), typeof value === "string" ? value : json, String);
  }
  return withText(h("textarea.json", { rows: 3, spellcheck: "false" }), json, parse);
}

function withText(control, text, valueOf) {
  control.value = text;
  return { control, valueOf };
}

function isNumeric(schema) {
  return schema.type === "number" || schema.type === "integer";
}

/** A property's schema, with a reference followed, and "this or null" taken apart. */
function simplified(schema, root) {
  const followed = (each) => ({ ...root.$defs?.[each.$ref?.split("/").pop()], ...each });
  const own = followed(schema);
  const options = own.anyOf ?? [own.type].flat().map((type) => ({ type }));
  const others = options.filter((option) => option.type !== "null");
  const only = others.length === 1 ? followed(others[0]) : { type: undefined };
  return { ...own, ...only, isNullable: others.length < options.length };
}
