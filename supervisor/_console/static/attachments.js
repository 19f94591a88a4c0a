// A message's files. Their bytes need the token, so they are fetched, and shown from memory.

import { download, path, withQuery } from "./api.js";
import { fill, h, whenSeen } from "./dom.js";
import * as format from "./format.js";
import { button, toast } from "./widgets.js";

// Only types that hold no script. An SVG or a PDF can only be saved.
const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/** `number` is that of the entry which holds the file, if it is known. */
export function attachment(file, sessionId, number = null) {
  const name = file.name ?? "attachment";
  if (file.url) return h("div.file", h("span", name), h("span.muted", `a link: ${file.url}`));

  const where = path`api/sessions/${sessionId}/attachments/${file.digest}`;
  const fetchBytes = () => download(withQuery(where, { after: number ? number - 1 : null }));

  async function save() {
    try {
      const href = URL.createObjectURL(await fetchBytes());
      h("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      toast(error.message, { isError: true });
    }
  }

  async function showPicture() {
    try {
      const src = URL.createObjectURL(new Blob([await fetchBytes()], { type: file.media_type }));
      const picture = h("img", { src, alt: name });
      await picture.decode().finally(() => URL.revokeObjectURL(src));
      fill(preview, picture);
    } catch {
      fill(preview, h("span.muted", "The picture cannot be shown."));
    }
  }

  const preview = PICTURES.includes(file.media_type) && whenSeen(h("div.preview"), showPicture);
  const about = h("span.muted", `${file.media_type}, ${format.bytes(file.size)}`);
  return h("div.file", preview, button(".link", name, save), about);
}
