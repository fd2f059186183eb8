// The image tab: a client of /v1/images/generations and /v1/images/edits.

const SHAPES = [[1, 1], [1, 3 / 4], [3 / 4, 1], [1 / 2, 1 / 2]];
const STRIDE = 16;

const element = (id) => document.getElementById(id);
let drawing = null; // aborts the request in progress

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", piece; !(piece = await reader.read()).done; ) {
    const blocks = (unread + piece.value).split("\n\n");
    unread = blocks.pop();
    for (const block of blocks) yield JSON.parse(block.slice(block.indexOf("data: ") + "data: ".length));
  }
}

function order() {
  const fields = { prompt: element("prompt").value, size: element("size").value, think: element("think").checked };
  Object.assign(fields, { stream: true, progress: true, partial_images: 3 });
  const photos = [...element("photo").files];
  if (!photos.length) return ["v1/images/generations", JSON.stringify(fields)];
  const form = new FormData();
  Object.entries(fields).forEach(([name, value]) => form.append(name, value));
  photos.forEach((photo) => form.append("image[]", photo));
  return ["v1/images/edits", form];
}

async function draw(request) {
  const [path, body] = order();
  element("thought").textContent = "";
  element("download").hidden = true;
  Object.assign(element("progress"), { hidden: false }).removeAttribute("value");
  for await (const event of eventsOf(await request(path, { method: "POST", body, signal: drawing.signal }))) {
    if (event.error) throw new Error(event.error.message);
    if (event.delta) element("thought").textContent += event.delta;
    if (event.steps) Object.assign(element("progress"), { max: event.steps, value: event.step });
    if (event.b64_json) Object.assign(element("picture"), { hidden: false, src: `data:image/png;base64,${event.b64_json}` });
    if (event.type.endsWith(".completed")) Object.assign(element("download"), { hidden: false, href: element("picture").src });
  }
}

export function offerImages(model, request, showProblem) {
  element("tabs").hidden = !model.tasks.some((task) => task === "draw" || task === "edit");
  element("photo-choice").hidden = !model.tasks.includes("edit");
  const edge = (share) => Math.round((model.longest_image_edge * share) / STRIDE) * STRIDE;
  const sizes = model.longest_image_edge ? SHAPES.map((shape) => shape.map(edge).join("x")) : [];
  element("size").replaceChildren(...["auto", ...sizes].map((size) => new Option(size)));
  element("commission").onsubmit = async (event) => {
    event.preventDefault();
    if (drawing) return drawing.abort();
    drawing = new AbortController();
    element("draw").textContent = "Stop";
    showProblem("");
    await draw(request).catch((error) => error.name === "AbortError" || showProblem(error.message));
    drawing = null;
    element("draw").textContent = "Draw";
    element("progress").hidden = true;
  };
}

for (const tab of document.querySelectorAll("[role=tab]")) {
  tab.onclick = () => {
    document.body.dataset.tab = tab.id.replace("show-", "");
    document.querySelectorAll("[role=tab]").forEach((each) => (each.ariaSelected = String(each === tab)));
  };
}
