//! Deals a step's CPUs on one node to its tasks.

use std::collections::{BTreeSet, VecDeque};

use muster_proto::v1::CpuBind;
use muster_proto::v1::cpu_bind::Kind;
use muster_slurm::syntax::distribution::CpuOrder;

use crate::machine::topology::Cpu;

pub struct StepCpus {
    /// The step's CPUs, of which there is at least one.
    pub cpus: BTreeSet<Cpu>,
    pub tasks: usize,
    pub cpus_per_task: usize,
    pub socket_order: CpuOrder,
    pub core_order: CpuOrder,
    pub tasks_per_core: Option<u32>,
    pub tasks_per_socket: Option<u32>,
}

/// The CPUs of one socket that no task has yet, and how many tasks it has.
struct FreeSocket {
    cpus: VecDeque<Cpu>,
    tasks: u32,
}

impl StepCpus {
    /// Leaves only the first threads of each core, unless too few would be left for the tasks.
    pub fn keep_threads(&mut self, threads: u32) {
        let all = Vec::from_iter(self.cpus.iter().copied());
        let cores = all.chunk_by(|a, b| a.core == b.core);
        let kept =
            BTreeSet::from_iter(cores.flat_map(|core| core.iter().take(threads as usize)).copied());
        if kept.len() >= (self.tasks * self.cpus_per_task).min(all.len()) {
            self.cpus = kept;
        }
    }

    /// The widest kind that has exactly as many units as the tasks need CPUs.
    pub fn fitting_kind(&self) -> Option<Kind> {
        let count = |unit: fn(&Cpu) -> u32| BTreeSet::from_iter(self.cpus.iter().map(unit)).len();
        let counts = [
            (Kind::Sockets, count(|cpu| cpu.socket)),
            (Kind::Cores, count(|cpu| cpu.core)),
            (Kind::Threads, self.cpus.len()),
        ];
        let fitting =
            counts.into_iter().find(|(_, count)| *count == self.tasks * self.cpus_per_task);
        fitting.map(|(kind, _)| kind)
    }

    /// The CPUs of each task.
    pub fn choose(&self, bind: &CpuBind) -> Vec<BTreeSet<u32>> {
        let within = |unit: fn(&Cpu) -> u32, units: &[u32]| {
            self.cpus
                .iter()
                .filter(|cpu| units.contains(&unit(cpu)))
                .map(|cpu| cpu.number)
                .collect()
        };
        let widened = |unit: fn(&Cpu) -> u32| {
            let dealt = self.deal(bind.kind() == Kind::Cores).into_iter();
            dealt.map(|own| within(unit, &Vec::from_iter(own.iter().map(unit)))).collect()
        };
        let in_turn = |unit: fn(&Cpu) -> u32| {
            let units = BTreeSet::from_iter(self.cpus.iter().map(unit));
            units.iter().cycle().take(self.tasks).map(|own| within(unit, &[*own])).collect()
        };
        let lists =
            bind.lists.iter().map(|list| &list.cpus[..]).cycle().chain(std::iter::repeat(&[][..]));
        let lists = lists.take(self.tasks);
        match bind.kind() {
            Kind::None => vec![self.cpus.iter().map(|cpu| cpu.number).collect(); self.tasks],
            Kind::Threads => widened(|cpu| cpu.number),
            Kind::Cores => widened(|cpu| cpu.core),
            Kind::Sockets => widened(|cpu| cpu.socket),
            Kind::Ldoms => widened(|cpu| cpu.numa_node),
            Kind::Rank => in_turn(|cpu| cpu.number),
            Kind::RankLdom => in_turn(|cpu| cpu.numa_node),
            Kind::Map | Kind::Mask => lists.map(|list| list.iter().copied().collect()).collect(),
            Kind::MapLdom | Kind::MaskLdom => {
                lists.map(|list| within(|cpu| cpu.numa_node, list)).collect()
            }
        }
    }

    /// Gives each task `cpus_per_task` CPUs. The rest of a core that has its tasks is passed over,
    /// and is used only when all other CPUs are. After that the deal starts again.
    fn deal(&self, owns_cores: bool) -> Vec<Vec<Cpu>> {
        let owns_cores = owns_cores || self.core_order == CpuOrder::Cyclic;
        let tasks_per_core = if owns_cores { 1 } else { self.tasks_per_core.unwrap_or(u32::MAX) };
        let mut sockets = Vec::new();
        let mut passed_over = BTreeSet::new();
        let mut turn = 0;
        let mut dealt: Vec<Vec<Cpu>> = Vec::new();
        for _ in 0..self.tasks {
            let mut own = Vec::new();
            while own.len() < self.cpus_per_task.min(self.cpus.len()) {
                let Some(open) = self.next_socket(&sockets, turn) else {
                    let rest = std::mem::take(&mut passed_over);
                    sockets = self.by_socket(if rest.is_empty() { &self.cpus } else { &rest });
                    turn = 0;
                    continue;
                };
                own.extend(sockets[open].cpus.pop_front());
                turn = open + usize::from(self.socket_order == CpuOrder::FullyCyclic);
            }
            let last = own[own.len() - 1];
            dealt.push(own);
            let on_core = |own: &&Vec<Cpu>| own.iter().any(|cpu| cpu.core == last.core);
            let is_full = tasks_per_core < u32::MAX
                && dealt.iter().filter(on_core).count() >= tasks_per_core as usize;
            for socket in sockets
                .iter_mut()
                .filter(|it| it.cpus.front().is_some_and(|cpu| cpu.socket == last.socket))
            {
                socket.tasks += 1;
                passed_over
                    .extend(socket.cpus.iter().filter(|cpu| is_full && cpu.core == last.core));
                socket.cpus.retain(|cpu| !passed_over.contains(cpu));
            }
            turn += usize::from(self.socket_order == CpuOrder::Cyclic);
        }
        dealt
    }

    /// The first socket from `turn` on that has a free CPU and room for a task, or else any with a CPU.
    fn next_socket(&self, sockets: &[FreeSocket], turn: usize) -> Option<usize> {
        let in_turn = (0..sockets.len()).map(|offset| (turn + offset) % sockets.len());
        let open = in_turn.filter(|socket| !sockets[*socket].cpus.is_empty());
        open.min_by_key(|socket| {
            self.tasks_per_socket.is_some_and(|most| sockets[*socket].tasks >= most)
        })
    }

    fn by_socket(&self, cpus: &BTreeSet<Cpu>) -> Vec<FreeSocket> {
        let all = Vec::from_iter(cpus.iter().copied());
        let sockets = all.chunk_by(|a, b| a.socket == b.socket).map(|socket| {
            let cores = socket.chunk_by(|a, b| a.core == b.core);
            let mut threads = Vec::from_iter(cores.flat_map(|core| core.iter().enumerate()));
            if self.core_order == CpuOrder::FullyCyclic {
                threads.sort_by_key(|(thread, _)| *thread);
            }
            FreeSocket { cpus: threads.into_iter().map(|(_, cpu)| *cpu).collect(), tasks: 0 }
        });
        sockets.collect()
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::CpuList;
    use muster_slurm::syntax::binding::mask;

    use super::*;

    /// Two sockets of two cores, each socket a NUMA node, where CPUs N and N+4 share a core.
    fn layout(tasks: usize, cpus_per_task: usize, socket_order: CpuOrder) -> StepCpus {
        let cpu = |number| Cpu {
            socket: number & 2,
            numa_node: number / 2 % 2,
            core: number % 4,
            number,
        };
        StepCpus {
            cpus: (0..8).map(cpu).collect(),
            tasks,
            cpus_per_task,
            socket_order,
            core_order: CpuOrder::Block,
            tasks_per_core: None,
            tasks_per_socket: None,
        }
    }

    fn masks(layout: StepCpus, kind: Kind) -> String {
        let lists = vec![CpuList { cpus: vec![1, 2] }, CpuList { cpus: vec![0] }];
        let bind = CpuBind { kind: kind.into(), lists, ..CpuBind::default() };
        Vec::from_iter(layout.choose(&bind).into_iter().map(mask)).join(" ")
    }

    #[test]
    fn each_kind_widens_the_cpus_that_a_task_is_dealt() {
        let block = |kind, tasks, cpus| masks(layout(tasks, cpus, CpuOrder::Block), kind);
        assert_eq!(block(Kind::None, 2, 1), "0xff 0xff");
        assert_eq!(block(Kind::Threads, 3, 1), "0x1 0x10 0x2");
        assert_eq!(block(Kind::Cores, 5, 1), "0x11 0x22 0x44 0x88 0x11");
        assert_eq!(block(Kind::Cores, 2, 3), "0x33 0xcc");
        assert_eq!(block(Kind::Sockets, 4, 2), "0x33 0x33 0xcc 0xcc");
        assert_eq!(block(Kind::Ldoms, 2, 4), "0x33 0xcc");
        assert_eq!(block(Kind::Rank, 3, 2), "0x1 0x2 0x4");
        assert_eq!(block(Kind::RankLdom, 3, 1), "0x33 0xcc 0x33");
        assert_eq!(block(Kind::Mask, 3, 1), "0x6 0x1 0x6");
        assert_eq!(block(Kind::MaskLdom, 2, 1), "0xcc 0x33");
    }

    #[test]
    fn sockets_and_cores_take_turns() {
        let threads = |layout| masks(layout, Kind::Threads);
        assert_eq!(threads(layout(4, 1, CpuOrder::Cyclic)), "0x1 0x4 0x10 0x40");
        assert_eq!(threads(layout(4, 2, CpuOrder::Cyclic)), "0x11 0x44 0x22 0x88");
        assert_eq!(threads(layout(2, 2, CpuOrder::FullyCyclic)), "0x5 0x50");
        let block = || layout(3, 1, CpuOrder::Block);
        assert_eq!(
            threads(StepCpus { core_order: CpuOrder::FullyCyclic, ..block() }),
            "0x1 0x2 0x10"
        );
        assert_eq!(threads(StepCpus { tasks_per_core: Some(1), ..block() }), "0x1 0x2 0x4");
        assert_eq!(threads(StepCpus { tasks_per_socket: Some(2), ..block() }), "0x1 0x10 0x4");
    }

    #[test]
    fn idle_threads_are_given_to_no_task() {
        let mut one_thread = layout(2, 2, CpuOrder::Cyclic);
        one_thread.keep_threads(1);
        assert_eq!(masks(one_thread, Kind::Cores), "0x3 0xc");
    }

    #[test]
    fn tasks_are_bound_unasked_only_if_they_fill_their_cpus() {
        let kinds = [2, 4, 8, 3].map(|tasks| layout(tasks, 1, CpuOrder::Cyclic).fitting_kind());
        assert_eq!(kinds, [Some(Kind::Sockets), Some(Kind::Cores), Some(Kind::Threads), None]);
    }
}
