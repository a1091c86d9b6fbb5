// Makes the page's requests to the app. Each takes a `signal` that cancels it.

import { checkLimits } from "./files.js";

const FORCEABLE_STATUS = 409;

/** A failed request. `remedy` names the action that may mend it: "force", "retry", or none. */
class RequestError extends Error {
  constructor(message, remedy) {
    super(message);
    this.remedy = remedy;
  }
}

/** Returns a study's result as HTML. */
export async function requestResult(study, signal) {
  const body = formWith(study.files);
  for (const view of study.views) body.append("view", view);
  body.append("indication", study.indication);
  if (study.force) body.append("force", "yes");
  return (await request("/report", { method: "POST", body, signal })).text();
}

/** Returns each study among a folder's files, as { name, files }. */
export async function requestStudies(files, signal) {
  const response = await request("/studies", { method: "POST", body: formWith(files), signal });
  const studies = await response.json();
  return studies.map(([name, indices]) => ({ name, files: indices.map((index) => files[index]) }));
}

/** Returns one file of an example. */
export async function requestExampleFile(name, signal) {
  const response = await request(`/examples/${encodeURIComponent(name)}`, { signal });
  return { name, content: await response.blob() };
}

/** Returns the page as the app would serve it now. */
export async function requestPage() {
  return new DOMParser().parseFromString(await (await request("/")).text(), "text/html");
}

function formWith(files) {
  checkLimits(files);
  const form = new FormData();
  for (const file of files) {
    form.append("name", file.name);
    form.append("file", file.content, "upload");
  }
  return form;
}

async function request(address, options) {
  let response;
  try {
    response = await fetch(address, options);
  } catch {
    throw new RequestError(
      "The upload failed. Check that medreport app is still running, and that no file has been moved or changed.",
      "retry",
    );
  }
  if (response.ok) return response;
  if (response.status >= 500) throw new RequestError("The app failed. Its terminal says why.", "retry");
  throw new RequestError(await response.text(), response.status === FORCEABLE_STATUS ? "force" : undefined);
}
