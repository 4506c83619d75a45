const [form, status, query, results] = ["search", "status", "query", "results"].map((id) =>
  document.getElementById(id),
);
const fileInput = document.getElementById("file");
let file = null;
let latestRequestId = 0;

function showStatus(message, isError = false) {
  status.textContent = message;
  status.className = isError ? "error" : "muted";
}

async function runSearch() {
  const options = new URLSearchParams(new FormData(form));
  if (!file) {
    // Keep the key percent-encoded: decoding would lose a file name's non-UTF-8 bytes.
    const key = location.search.match(/[?&](key=[^&]*)/);
    location.search = key ? `${key[1]}&${options}` : options;
    return;
  }
  const requestId = ++latestRequestId;
  showStatus("Searching…");
  let html = "";
  let errorMessage = "";
  try {
    const response = await fetch(`hits?${options}`, { method: "POST", body: file });
    if (response.ok) html = await response.text();
    else errorMessage = (await response.json()).error;
  } catch {
    errorMessage = "the file could not be sent. Is it too large, or has the server stopped?";
  }
  if (requestId !== latestRequestId) return;
  results.innerHTML = html;
  query.hidden = Boolean(errorMessage);
  showStatus(errorMessage && `${file.name}: ${errorMessage}`, true);
}

function selectFile(files) {
  if (!files.length) return;
  file = files[0];
  const preview = query.querySelector("img");
  preview.hidden = true; // until it has loaded: a browser cannot show every format
  preview.onload = () => (preview.hidden = false);
  URL.revokeObjectURL(preview.src);
  preview.src = URL.createObjectURL(file);
  query.querySelector("h2").textContent = file.name;
  runSearch();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  runSearch();
});
form.feature.addEventListener("change", () => file && runSearch());
fileInput.addEventListener("change", () => selectFile(fileInput.files));
document.addEventListener("paste", (event) => selectFile(event.clipboardData.files));
for (const eventType of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(eventType, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", eventType === "dragover");
    if (eventType === "drop") selectFile(event.dataTransfer.files);
  });
}
