// Calls to the server, as the signed-in user.
export const csrf = () => ({"X-CSRF-Token": document.querySelector("meta[name=csrf]").content});

// XMLHttpRequest, since fetch tells of no upload's progress and parses no HTML.
export function call(method, url, {body, headers = {}, onProgress, html = false} = {}) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, url);
    for (const [name, value] of Object.entries({...csrf(), ...headers})) request.setRequestHeader(name, value);
    if (onProgress) request.upload.onprogress = event => onProgress(event.loaded);
    if (html) request.responseType = "document";
    if (method === "GET") request.timeout = 30_000;
    request.onerror = request.ontimeout = () => reject(new Error("The server cannot be reached."));
    request.onload = () => {
      const type = request.getResponseHeader("Content-Type") ?? "";
      const reply = !html && type.includes("json") ? JSON.parse(request.responseText) : request.response;
      if (request.status < 300) resolve(reply);
      else if (!html && type.includes("problem")) reject(Object.assign(new Error(reply.detail), {fields: reply.fields}));
      else reject(Object.assign(new Error(`The server answers ${request.status}.`), {status: request.status}));
    };
    request.send(body);
  });
}

export function showError(error) {
  document.getElementById("trouble").textContent = error?.message.replaceAll("`", "") ?? "";
}

// Runs one thing for a button at a time, and shows what went wrong.
export async function busy(button, work) {
  if (button.hasAttribute("aria-busy")) return;
  button.setAttribute("aria-busy", "true");
  showError(null);
  try {
    await work();
  } catch (error) {
    showError(error);
  } finally {
    button.removeAttribute("aria-busy");
  }
}
