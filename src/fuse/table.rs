//! What the kernel remembers: nodes, open handles and backing ids. Every change goes to the journal.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use fuser::Errno;
use serde::{Deserialize, Serialize};

use crate::journal::{Inheritance, Journal};
use crate::origin::Version;
use crate::text::{below, join_path};

pub const ROOT: u64 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Content {
    Directory,
    Object(Arc<Version>),
    Draft(u64),
}

impl Content {
    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Directory, Self::Directory) => true,
            (Self::Object(a), Self::Object(b)) => a.path == b.path && a.same_content(b),
            (Self::Draft(a), Self::Draft(b)) => a == b,
            _ => false,
        }
    }

    /// The same in every mount and process, and different for each version.
    pub fn inode_number(&self, path: &str) -> u64 {
        let mut hasher = DefaultHasher::new();
        match self {
            Self::Directory => path.hash(&mut hasher),
            Self::Object(version) => (path, version.tag(), version.size).hash(&mut hasher),
            Self::Draft(id) => (path, id).hash(&mut hasher),
        }
        (hasher.finish() >> 1).max(ROOT + 1)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    pub id: u64,
    /// `st_ino`. Two nodes share it when one version is open both by passthrough and through FUSE.
    pub inode: u64,
    pub path: String,
    pub content: Content,
    lookups: u64,
    /// Whether lookups of its path still lead here.
    pub is_current: bool,
    /// The kernel may hold pages from when this node was a draft.
    pub has_stale_pages: bool,
    /// A push may still be on its way, so the node must never get other content.
    pub may_be_pushed: bool,
}

impl Node {
    fn new(id: u64, inode: u64, path: &str, content: Content) -> Self {
        let path = path.to_owned();
        Self { id, inode, path, content, lookups: 0, is_current: false, has_stale_pages: false, may_be_pushed: false }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Access {
    /// Through the node's page cache.
    Cached,
    Passthrough {
        backing: u32,
        direct: bool,
    },
    Draft {
        id: u64,
        writes: bool,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Handle {
    pub id: u64,
    pub node: u64,
    pub access: Access,
    /// The process that opened it, or 0 if it is outside our PID namespace.
    pub opener: u32,
    pub is_direct: bool,
    /// Its opener has closed it, though the kernel may not have released it yet.
    pub is_closed: bool,
    /// The descriptor tables that have written through it, by lock owner.
    pub writers: Vec<u64>,
    /// This process opened it, to read pushed pages back.
    #[serde(default)]
    pub is_own: bool,
}

impl Handle {
    pub fn new(id: u64, node: u64, access: Access, opener: u32) -> Self {
        Self { id, node, access, opener, is_direct: false, is_closed: false, writers: Vec::new(), is_own: false }
    }
}

pub struct Table {
    journal: Arc<Journal>,
    nodes: HashMap<u64, Node>,
    current: HashMap<String, u64>,
    handles: HashMap<u64, Handle>,
    handles_by_node: HashMap<u64, Vec<u64>>,
}

impl Table {
    pub fn new(journal: Arc<Journal>, inherited: &Inheritance) -> Self {
        let root = Node { is_current: true, ..Node::new(ROOT, ROOT, "", Content::Directory) };
        let nodes: HashMap<u64, Node> = inherited.all("node").chain([root]).map(|node| (node.id, node)).collect();
        let current = nodes.values().filter(|node| node.is_current).map(|node| (node.path.clone(), node.id)).collect();
        let mut table = Self { journal, nodes, current, handles: HashMap::new(), handles_by_node: HashMap::new() };
        inherited.all("handle").for_each(|handle| table.index(handle));
        table
    }

    pub fn node(&self, id: u64) -> Result<&Node, Errno> {
        self.nodes.get(&id).ok_or(Errno::ESTALE)
    }

    /// Counts one lookup of the node for this content, making it if need be. A `private` node is given out once.
    pub fn look_up(&mut self, path: &str, content: Content, private: bool) -> Node {
        let found = self.current.get(path).copied().filter(|id| !private && self.nodes[id].content.is_same(&content));
        let id = found.unwrap_or_else(|| {
            let inode = content.inode_number(path);
            let id = (inode..).find(|id| !self.nodes.contains_key(id)).unwrap_or(inode);
            self.nodes.insert(id, Node::new(id, inode, path, content));
            if !private {
                self.make_current(id);
            }
            id
        });
        self.change(id, |node| node.lookups += 1);
        self.nodes[&id].clone()
    }

    /// Counts one more lookup of a node that the kernel knows already.
    pub fn look_up_again(&mut self, id: u64) -> Result<Node, Errno> {
        self.change(id, |node| node.lookups += 1);
        self.node(id).cloned()
    }

    pub fn forget(&mut self, id: u64, lookups: u64) {
        match self.nodes.get(&id) {
            Some(node) if node.lookups > lookups => self.change(id, |node| node.lookups -= lookups),
            Some(_) if id != ROOT => {
                self.retire(id);
                self.nodes.remove(&id);
                self.journal.remove(&format!("node/{id}"));
            }
            _ => {}
        }
    }

    pub fn make_current(&mut self, id: u64) {
        let Some(path) = self.nodes.get(&id).map(|node| node.path.clone()) else { return };
        self.retire_path(&path);
        self.current.insert(path, id);
        self.change(id, |node| node.is_current = true);
    }

    /// Makes the next lookup of the node's path get a new node.
    pub fn retire(&mut self, id: u64) {
        if let Some(node) = self.nodes.get(&id).filter(|node| node.is_current) {
            self.current.remove(&node.path);
            self.change(id, |node| node.is_current = false);
        }
    }

    pub fn retire_path(&mut self, path: &str) {
        self.current.get(path).copied().inspect(|&id| self.retire(id));
    }

    /// Moves the nodes at and below `from`. `copy_of` gives an object's new version. Returns the nodes that got one.
    pub fn rename(&mut self, from: &str, to: &str, copy_of: impl Fn(&Version) -> Option<Version>) -> Vec<u64> {
        self.retire_path(to);
        let new_path = |path: &str| {
            if path == from { Some(to.to_owned()) } else { below(from, path).map(|rest| join_path(to, rest)) }
        };
        let moved: Vec<_> =
            self.nodes.values().filter_map(|node| Some((node.id, node.is_current, new_path(&node.path)?))).collect();
        let mut copied = Vec::new();
        for (id, was_current, path) in moved {
            self.retire(id);
            self.change(id, |node| {
                node.path = path;
                if let Some(copy) = if let Content::Object(old) = &node.content { copy_of(old) } else { None } {
                    node.content = Content::Object(Arc::new(copy));
                    copied.push(id);
                }
            });
            if was_current {
                self.make_current(id);
            }
        }
        copied
    }

    pub fn change(&mut self, id: u64, change: impl FnOnce(&mut Node)) {
        if let Some(node) = self.nodes.get_mut(&id) {
            change(node);
            self.journal.put(&format!("node/{id}"), node);
        }
    }

    pub fn nodes_of_draft(&self, draft: u64) -> Vec<u64> {
        self.nodes.values().filter(|node| node.content.is_same(&Content::Draft(draft))).map(|node| node.id).collect()
    }

    pub fn handle(&self, id: u64) -> Result<&Handle, Errno> {
        self.handles.get(&id).ok_or(Errno::EBADF)
    }

    pub fn handles(&self) -> impl Iterator<Item = &Handle> {
        self.handles.values()
    }

    pub fn handles_of(&self, node: u64) -> impl Iterator<Item = &Handle> {
        self.handles_by_node.get(&node).into_iter().flatten().map(|id| &self.handles[id])
    }

    /// All passthrough opens of a node must name the same registration.
    pub fn backing_of(&self, node: u64) -> Option<u32> {
        let backing = |handle: &Handle| {
            if let Access::Passthrough { backing, .. } = handle.access { Some(backing) } else { None }
        };
        self.handles_of(node).next().and_then(backing)
    }

    pub fn put_handle(&mut self, handle: Handle) {
        self.journal.put(&format!("handle/{}", handle.id), &handle);
        self.index(handle);
    }

    pub fn remove_handle(&mut self, id: u64) -> Option<Handle> {
        let handle = self.handles.remove(&id)?;
        self.journal.remove(&format!("handle/{id}"));
        let siblings = self.handles_by_node.entry(handle.node).or_default();
        siblings.retain(|&other| other != id);
        if siblings.is_empty() {
            self.handles_by_node.remove(&handle.node);
        }
        Some(handle)
    }

    fn index(&mut self, handle: Handle) {
        let (id, node) = (handle.id, handle.node);
        if self.handles.insert(id, handle).is_none() {
            self.handles_by_node.entry(node).or_default().push(id);
        }
    }
}

#[test]
fn a_released_journal_gives_every_node_and_handle() {
    let (journal, inherited) = crate::journal::released();
    let table = Table::new(Arc::new(journal), &inherited);
    assert_eq!(table.nodes.len(), inherited.all::<serde_json::Value>("node").count() + 1);
    let access_to = |path: &str| table.handles_of(table.current[path]).map(|handle| handle.access).collect::<Vec<_>>();
    assert!(access_to("partial") == [Access::Cached]);
    assert!(access_to("whole") == [Access::Passthrough { backing: 2, direct: false }]);
    assert!(access_to("folder/draft") == [Access::Draft { id: 112, writes: true }]);
}
