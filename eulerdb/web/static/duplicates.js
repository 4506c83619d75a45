// Keeps the Duplicates views current, and submits their forms without losing the scroll position.
const CHECK_INTERVAL_MS = 10_000;
const PROGRESS_INTERVAL_MS = 300;

const main = document.querySelector("main");
let latestRequestId = 0;
let timer = null;
let isSubmitting = false;

// An empty token means that no list is shown.
function getToken() {
  return main.querySelector("[data-token]")?.dataset.token ?? "";
}

function replaceContent(...nodes) {
  const { scrollX, scrollY } = window;
  // Temporary content is short, so the height is held until the list returns.
  main.style.minHeight = `${main.offsetHeight}px`;
  main.replaceChildren(...nodes);
  if (getToken()) main.style.minHeight = "";
  scrollTo(scrollX, scrollY);
}

function showNotice(text) {
  const notice = Object.assign(document.createElement("p"), { className: "notice sticky", role: "status" });
  notice.textContent = text;
  replaceContent(notice);
}

function scheduleCheck() {
  clearTimeout(timer);
  const delay = main.querySelector("progress") ? PROGRESS_INTERVAL_MS : CHECK_INTERVAL_MS;
  timer = setTimeout(checkContent, delay);
}

async function loadContent(url, options = {}) {
  const requestId = ++latestRequestId;
  clearTimeout(timer);
  try {
    const response = await fetch(url, { ...options, headers: { Accept: "text/html" } });
    const html = await response.text();
    if (requestId !== latestRequestId) return;
    if (response.redirected) history.replaceState(null, "", response.url);
    if (response.status !== 204) {
      replaceContent(...new DOMParser().parseFromString(html, "text/html").querySelector("main").childNodes);
    }
  } catch {
    if (requestId !== latestRequestId) return;
    showNotice("The list cannot be checked. Has the server stopped?");
  }
  scheduleCheck();
}

function checkContent() {
  if (isSubmitting || document.hidden) return;
  // The query stays percent-encoded: decoding would lose a file name's non-UTF-8 bytes.
  loadContent(`${location.pathname}${location.search || "?"}&token=${getToken()}`);
}

// After the first click of a double click, another member's button can be under the pointer.
main.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form[method=post], .toast")) event.preventDefault();
});
main.addEventListener("submit", async (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  if (isSubmitting) return;
  const body = new URLSearchParams(new FormData(event.target, event.submitter));
  main.inert = isSubmitting = true;
  await loadContent(event.target.action, { method: "POST", body });
  main.inert = isSubmitting = false;
  scheduleCheck();
  main.querySelector(".toast button")?.focus({ preventScroll: true });
});
main.addEventListener("change", (event) => {
  if (event.target.name === "relation") event.target.form.submit();
});
// The back/forward cache restores the document as it was left, so it must be left without a list.
addEventListener("pagehide", (event) => {
  latestRequestId++;
  if (event.persisted) showNotice("Checking for changes…");
});
addEventListener("pageshow", (event) => (event.persisted ? checkContent() : scheduleCheck()));
addEventListener("focus", checkContent);
document.addEventListener("visibilitychange", checkContent);
