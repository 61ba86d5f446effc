// The form: files are uploaded as they are dropped, and the server says what it makes of each change.
import {busy, call, showError, csrf} from "./api.js";
import {morph} from "./morph.js";

const form = document.getElementById("job");
const preview = document.getElementById("preview");
// By the input's place in the spec: the files that this page has uploaded, and the uploads under way.
const uploaded = new Map();
const uploading = new Map();
let key, latest = 0, typing;

const body = () => JSON.stringify(Object.fromEntries(new FormData(form)));
const fieldAt = place => form.querySelector(`[data-place="${CSS.escape(place)}"]`);

function showFaults(faults) {
  for (const field of form.querySelectorAll("[data-place]")) {
    const {place} = field.dataset;
    const [, reason = ""] = Object.entries(faults).find(([name]) => `${name}.`.startsWith(`${place}.`)) ?? [];
    field.querySelector(".fault").textContent = reason;
    document.getElementById(place).ariaInvalid = reason ? "true" : null;
    if (reason) field.closest("details")?.setAttribute("open", "");
  }
}

async function refreshPreview() {
  const own = ++latest;
  try {
    const fresh = await call("POST", "/submit/preview", {body: body(), html: true});
    if (own !== latest) return;
    showError(null);
    morph(preview, fresh.getElementById("preview"));
    const faults = [...preview.querySelectorAll("[data-fault]")];
    showFaults(Object.fromEntries(faults.map(({dataset}) => [dataset.fault, dataset.reason])));
  } catch (error) {
    showError(error);
  }
}

function changed(delay) {
  // The same form, sent twice, makes one job.
  key = crypto.getRandomValues(new BigUint64Array(2)).join("-");
  clearTimeout(typing);
  typing = setTimeout(refreshPreview, delay);
}

function discard(files = []) {
  for (const file of files) fetch(`/v1/files/${file.id}`, {method: "DELETE", headers: csrf(), keepalive: true});
}

function showFiles(place) {
  const [field, files] = [fieldAt(place), uploaded.get(place)];
  if (!field || !files) return;
  document.getElementById(place).value = files.map(file => file.id).join(",");
  const others = files.length > 1 ? ` and ${files.length - 1} more` : "";
  field.querySelector(".drop span").textContent = files[0].name + others;
}

async function upload(place, chosen) {
  const files = [...chosen].sort((a, b) => a.name.localeCompare(b.name, "en", {numeric: true}));
  const total = files.reduce((sum, file) => sum + file.size, 0) || 1;
  const bar = fieldAt(place).querySelector("progress");
  const stored = [];
  let done = 0;
  showError(null);
  Object.assign(bar, {hidden: false, value: 0});
  try {
    for (const file of files) {
      const query = new URLSearchParams({name: file.name, attached: true});
      const onProgress = sent => (bar.value = (done + sent) / total);
      const headers = {"Content-Type": "application/octet-stream"};
      stored.push(await call("POST", `/v1/files?${query}`, {body: file, headers, onProgress}));
      done += file.size;
    }
  } catch (error) {
    discard(stored);
    throw error;
  } finally {
    bar.hidden = true;
  }
  discard(uploaded.get(place));
  uploaded.set(place, stored);
  showFiles(place);
  changed(0);
}

function queueUpload(picker, files) {
  const {place} = picker.closest("[data-place]").dataset;
  const chosen = [...files];
  if (!chosen.length) return;
  // One after the other, so that the file that was dropped last is the one that stays.
  const turn = Promise.allSettled([uploading.get(place)]).then(() => upload(place, chosen));
  uploading.set(place, turn);
  turn.catch(error => {
    uploading.delete(place);
    showError(error);
  });
}

async function changeKind(kind) {
  const typed = [...new FormData(form)].filter(([place]) => !/^(kind|sweep|params\.)/.test(place));
  const fresh = await call("GET", `/submit?kind=${kind}`, {html: true});
  if (document.getElementById("kind").value !== kind) return;
  morph(document.getElementById("fields"), fresh.getElementById("fields"));
  history.replaceState(null, "", `?kind=${kind}`);
  for (const place of uploaded.keys()) showFiles(place);
  for (const [place, text] of typed) {
    if (!text || !fieldAt(place)) continue;
    document.getElementById(place).value = text;
    fieldAt(place).closest("details")?.setAttribute("open", "");
  }
  changed(0);
}

form.addEventListener("input", ({target}) => {
  if (target.id === "kind") changeKind(target.value).catch(showError);
  else if (target.type !== "file") changed(350);
});
form.addEventListener("change", ({target}) => {
  if (target.type !== "file") return;
  queueUpload(target, target.files);
  target.value = "";
});

// A file that is dropped beside its place would otherwise take the page's.
addEventListener("dragover", event => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", event => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  const picker = (event.target.closest?.(".as-file") ?? form).querySelector("input[type=file]");
  picker.closest("details")?.setAttribute("open", "");
  queueUpload(picker, event.dataTransfer.files);
});

form.addEventListener("submit", event => {
  event.preventDefault();
  busy(form.querySelector("button"), async () => {
    await Promise.all(uploading.values());
    clearTimeout(typing);
    latest += 1;
    const [sent, before] = [body(), new Map(uploaded)];
    // From here on a job may have these files, even if no reply comes.
    for (const [place, files] of before) if (files.some(file => sent.includes(file.id))) uploaded.delete(place);
    try {
      const made = await call("POST", "/submit", {body: sent, headers: {"Idempotency-Key": key}});
      uploaded.forEach(files => discard(files));
      uploaded.clear();
      location.assign(made.location);
    } catch (error) {
      if (!Object.keys(error.fields ?? {}).length) throw error;
      for (const [place, files] of before) uploaded.set(place, files);
      showFaults(error.fields);
      const first = form.querySelector("[aria-invalid]");
      if (!first) throw error;
      first.focus();
    }
  });
});

addEventListener("beforeunload", event => uploaded.size && event.preventDefault());
addEventListener("pagehide", () => uploaded.forEach(files => discard(files)));
addEventListener("pageshow", event => event.persisted && location.reload());
changed(0);
