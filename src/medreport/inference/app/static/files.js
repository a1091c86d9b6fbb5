// Collects the files that a user drops or chooses. Each is returned as { name, content }.

const limits = JSON.parse(document.body.dataset.limits);

/** Returns the files of a file input. Those of a folder are named by their path. */
export function chosenFiles(input) {
  return [...input.files].map((content) => ({ name: content.webkitRelativePath || content.name, content }));
}

/** Returns what a drop holds. A browser allows this only while the drop event is being handled. */
export function droppedItems(transfer) {
  const items = [...transfer.items].filter((item) => item.kind === "file");
  return items.map((item) => {
    const entry = item.webkitGetAsEntry();
    return entry?.isDirectory ? entry : item.getAsFile();
  });
}

/** Returns the files of `droppedItems`, including all those inside its folders. */
export async function filesOf(items) {
  const files = [];
  for (const item of items) {
    if (item.isDirectory) await addFolder(item, files);
    else files.push({ name: item.name, content: item });
  }
  return files;
}

/** Throws if the server would refuse so many files, so that they are not sent in vain. */
export function checkLimits(files) {
  const bytes = files.reduce((sum, file) => sum + file.content.size, 0);
  if (files.length > limits.files || bytes > limits.bytes) throw new Error(limits.message);
}

async function addFolder(folder, files) {
  const reader = folder.createReader();
  // A reader gives a folder's entries in batches, and then an empty batch.
  const nextBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  for (let batch = await nextBatch(); batch.length; batch = await nextBatch()) {
    for (const entry of batch) {
      if (entry.name.startsWith(".")) continue;
      if (entry.isDirectory) {
        await addFolder(entry, files);
      } else {
        const content = await new Promise((resolve, reject) => entry.file(resolve, reject));
        files.push({ name: entry.fullPath.slice(1), content });
        checkLimits(files);
      }
    }
  }
}
